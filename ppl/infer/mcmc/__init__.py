"""Markov chain Monte Carlo."""

from ppl.infer.mcmc import util
from ppl.infer.mcmc.api import MCMC
from ppl.infer.mcmc.checks import ConvergenceWarning
from ppl.infer.mcmc.hmc import HMC
from ppl.infer.mcmc.mcmc_kernel import MCMCKernel
from ppl.infer.mcmc.nuts import NUTS
from ppl.infer.mcmc.rwkernel import RandomWalkKernel

__all__ = ["HMC", "MCMC", "NUTS", "ConvergenceWarning", "MCMCKernel", "RandomWalkKernel", "util"]
