"""Experts that do not all fit on the device: slots for some, and the ways by which the others reach it."""

from .routed import CachedExperts

__all__ = ["CachedExperts"]
