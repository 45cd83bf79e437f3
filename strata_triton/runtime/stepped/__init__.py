"""The stepped window, in which the CPU computes some of the missing experts. Importing it loads numba."""

from .window import SteppedWindow

__all__ = ["SteppedWindow"]
