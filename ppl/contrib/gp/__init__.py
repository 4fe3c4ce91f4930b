"""Gaussian processes: kernels, likelihoods, and exact, sparse and variational models."""

from ppl.contrib.gp import kernels, likelihoods, models, util
from ppl.contrib.gp.parameterized import Parameterized

__all__ = ["Parameterized", "kernels", "likelihoods", "models", "util"]
