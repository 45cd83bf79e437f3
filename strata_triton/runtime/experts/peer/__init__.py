"""The executors for a peer: a second card, which computes the experts that it holds."""
