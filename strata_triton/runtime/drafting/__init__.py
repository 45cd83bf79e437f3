"""Guesses of the next tokens, and the choice of how many to verify."""

from .speculator import Speculator, Take

__all__ = ["Speculator", "Take"]
