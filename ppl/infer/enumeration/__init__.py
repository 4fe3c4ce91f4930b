"""Sums discrete sites out exactly."""
