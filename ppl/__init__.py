"""Probabilistic programming on PyTorch."""

__version__ = "0.1.0"
