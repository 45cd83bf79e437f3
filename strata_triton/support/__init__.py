"""What every other package shares: errors, sizes, progress, atomic writes and facts about the host."""
