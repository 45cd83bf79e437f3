"""Which path and tile each product of the expert layer takes: measured by `tuner`, looked up by `choosing`."""
