"""A worker: the process that holds a peer's experts, and computes them for a model in another process."""
