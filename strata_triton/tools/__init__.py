"""The work behind the commands that measure, tune or examine, and that make no reply."""
