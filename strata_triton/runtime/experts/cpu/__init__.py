"""The executor that computes some of decode's cache misses on the CPU. Importing its modules loads numba."""
