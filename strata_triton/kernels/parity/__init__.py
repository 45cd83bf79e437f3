"""Kernels against their twins, on the user's own card: at a model's first load, and for `doctor`."""
