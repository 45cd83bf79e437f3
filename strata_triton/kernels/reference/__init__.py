"""References for the Triton kernels, in plain torch. The CPU backend runs most of them as well."""
