"""Inference: objectives, the optimisation loop, and prediction."""

from ppl.absent import explain_absent_names
from ppl.infer import autoguide, mcmc, reparam
from ppl.infer.abstract_infer import EmpiricalMarginal, TracePosterior
from ppl.infer.discrete import infer_discrete
from ppl.infer.elbo import ELBO
from ppl.infer.enum import config_enumerate
from ppl.infer.importance import Importance
from ppl.infer.mcmc import HMC, MCMC, NUTS, RandomWalkKernel
from ppl.infer.objectives.energy_distance import EnergyDistance
from ppl.infer.objectives.mmd import Trace_MMD
from ppl.infer.objectives.tail_adaptive import TraceTailAdaptive_ELBO
from ppl.infer.objectives.tensor_monte_carlo import TraceTMC_ELBO
from ppl.infer.objectives.wake_sleep import ReweightedWakeSleep
from ppl.infer.particles.csis import CSIS
from ppl.infer.particles.svgd import SVGD, IMQSteinKernel, RBFSteinKernel
from ppl.infer.particles.weighed import WeighedPredictive
from ppl.infer.posterior.result import Posterior
from ppl.infer.predictive import Predictive, log_likelihood
from ppl.infer.renyi_elbo import JitRenyiELBO, RenyiELBO
from ppl.infer.smcfilter import SMCFilter
from ppl.infer.svi import SVI, EpochsResult, SVIResult
from ppl.infer.trace_elbo import JitTrace_ELBO, Trace_ELBO
from ppl.infer.trace_mean_field_elbo import JitTraceMeanField_ELBO, TraceMeanField_ELBO
from ppl.infer.traceenum_elbo import JitTraceEnum_ELBO, TraceEnum_ELBO
from ppl.infer.tracegraph_elbo import JitTraceGraph_ELBO, TraceGraph_ELBO
from ppl.infer.util import enable_validation, is_validation_enabled

__all__ = [
    "CSIS",
    "ELBO",
    "HMC",
    "MCMC",
    "NUTS",
    "SVGD",
    "SVI",
    "EmpiricalMarginal",
    "EnergyDistance",
    "EpochsResult",
    "IMQSteinKernel",
    "Importance",
    "JitRenyiELBO",
    "JitTraceEnum_ELBO",
    "JitTraceGraph_ELBO",
    "JitTraceMeanField_ELBO",
    "JitTrace_ELBO",
    "Posterior",
    "Predictive",
    "RBFSteinKernel",
    "RandomWalkKernel",
    "RenyiELBO",
    "ReweightedWakeSleep",
    "SMCFilter",
    "SVIResult",
    "TraceEnum_ELBO",
    "TraceGraph_ELBO",
    "TraceMeanField_ELBO",
    "TracePosterior",
    "TraceTMC_ELBO",
    "TraceTailAdaptive_ELBO",
    "Trace_ELBO",
    "Trace_MMD",
    "WeighedPredictive",
    "autoguide",
    "config_enumerate",
    "enable_validation",
    "infer_discrete",
    "is_validation_enabled",
    "log_likelihood",
    "mcmc",
    "reparam",
]

explain_absent_names(globals())
