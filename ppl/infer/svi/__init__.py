"""Stochastic variational inference."""

from ppl.infer.svi.svi import SVI, EpochsResult, SVIResult

__all__ = ["SVI", "EpochsResult", "SVIResult"]
