"""Families with their reparameterised gradients switched off, to try other estimators on."""

from ppl.distributions.categorical import Dirichlet
from ppl.distributions.continuous import Beta, Gamma, Normal


class NonreparameterizedBeta(Beta):
    """A ``Beta`` without ``rsample``."""

    has_rsample = False


class NonreparameterizedDirichlet(Dirichlet):
    """A ``Dirichlet`` without ``rsample``."""

    has_rsample = False


class NonreparameterizedGamma(Gamma):
    """A ``Gamma`` without ``rsample``."""

    has_rsample = False


class NonreparameterizedNormal(Normal):
    """A ``Normal`` without ``rsample``."""

    has_rsample = False
