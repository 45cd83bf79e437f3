"""Kernels against their references, on the user's own card: at a model's first load, and for `doctor`."""
