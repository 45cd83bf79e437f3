"""Which path and tile each matmul of the expert layer takes: measured by `tuner`, looked up by `choosing`."""
