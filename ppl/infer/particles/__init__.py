"""Posteriors that are sets of particles: moved, weighed or resampled."""
