"""Further cards: helpers, which lend their memory, and a peer, which computes its own experts."""
