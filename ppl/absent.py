"""What Pyro 1.9 has and ppl lacks, so that asking for it says what to use in its place.

``docs/tools/write_absent.py`` writes these tables into ``docs/from-pyro.md``.
"""

import dis
import importlib
import sys
from collections.abc import Mapping
from importlib.abc import MetaPathFinder
from typing import Any

from ppl.aliases import ALIASES, FORWARDED, install_shadowed

#: From names, separated by spaces, to advice.
ABSENT = {
    "iarange irange": "`ppl.plate`",
    "barrier": "the value itself, since ppl has no lazy values",
    "log": "Python's `logging`",
    "AVFMultivariateNormal OMTMultivariateNormal": "`MultivariateNormal`",
    "GaussianScaleMixture MixtureOfDiagNormals MixtureOfDiagNormalsSharedCovariance": (
        "`MixtureSameFamily`, or an enumerated site"
    ),
    "GammaGaussianHMM GaussianMRF LinearHMM": (
        "`GaussianHMM`, which takes batches, or a loop over latent states"
    ),
    "GroupedNormalNormal": "a latent effect in a plate",
    "NanMaskedMultivariateNormal": '`ppl.sample(..., missing="skip")`',
    "VonMises3D": "`ProjectedNormal`",
    "SineBivariateVonMises SineSkewed": "`VonMises`",
    "SoftAsymmetricLaplace": "`SkewLogistic` or `AsymmetricLaplace`",
    "Stable StableWithLogProb": "`StudentT`, for heavy tails",
    "CoalescentRateLikelihood CoalescentTimes CoalescentTimesWithRate OneOneMatching "
    "OneTwoMatching Rejector SpanningTree TruncatedPolyaGamma": (
        "a subclass of `TorchDistribution`, or `ppl.factor`"
    ),
    "corr_cholesky_constraint CorrLCholeskyTransform": "`corr_cholesky`, `CorrCholeskyTransform`",
    "NeuralAutoregressive ConditionalNeuralAutoregressive Polynomial "
    "neural_autoregressive conditional_neural_autoregressive polynomial": (
        "`zuko.flows.NAF` or `zuko.flows.SOSPF`, in `FlowDistribution` or `AutoNormalizingFlow`"
    ),
    "GeneralizedChannelPermute Householder MatrixExponential Sylvester "
    "ConditionalGeneralizedChannelPermute ConditionalHouseholder ConditionalMatrixExponential "
    "ConditionalPlanar ConditionalRadial generalized_channel_permute householder "
    "matrix_exponential sylvester conditional_generalized_channel_permute "
    "conditional_householder conditional_matrix_exponential conditional_planar "
    "conditional_radial": "`affine_coupling` or `spline_coupling`, with `permute` between layers",
    "ELUTransform LeakyReLUTransform elu leaky_relu": "`SoftplusTransform` or `spline`",
    "PositivePowerTransform": "`PowerTransform`",
    "SimplexToOrderedTransform": "`OrderedTransform`",
    "DCTAdam": "`ClippedAdam`, on a model under `DiscreteCosineReparam`",
    "AutoGaussian AutoStructured": "`AutoSparseNormal`, or an `AutoGuideList`",
    "StructuredReparam": "`NeuTraReparam`",
    "GumbelSoftmaxReparam LatentStableReparam LinearHMMReparam "
    "StableReparam SymmetricStableReparam": (
        "`LocScaleReparam`, `TransformReparam` or a subclass of `Reparam`"
    ),
    "ConjugateReparam collapse": "`BetaBinomial`, `GammaPoisson` or `DirichletMultinomial`",
    "StreamingMCMC": "`MCMC`",
    "ArrowheadMassMatrix BlockMassMatrix": "the `full_mass` option of `NUTS`",
    "TracePredictive": "`Predictive`",
    "MHResampler": "the weights of `WeighedPredictive`",
    "LRScheduler": "`PyroLRScheduler`",
}

#: The same for Pyro's lesser helpers.
ABSENT_HELPERS = {
    "check_traces_match check_traceenum_requirements check_if_enumerated "
    "check_fully_reparametrized": ("`elbo.loss(model, guide, ...)`, which makes these checks"),
    "iter_discrete_escape iter_discrete_extend enumerate_site": (
        "`poutine.trace` with `replay`, `queue` or `enum`"
    ),
    "torch_exp torch_sum torch_float gather detach clamp_preserve_gradients "
    "log_matrix_product tanh jit_iter": "torch's own functions, and `TanhTransform`",
    "copy_docs_from weakmethod timed is_scheduler save_visualization": (
        "Python's standard library"
    ),
    "ConstantConditionalDistribution ConstantConditionalTransform": (
        "the plain distribution or transform, which `ConditionalTransformedDistribution` accepts"
    ),
    "ConditionedGeneralizedChannelPermute ConditionedHouseholder ConditionedMatrixExponential"
    " ConditionedPlanar ConditionedRadial ConditionedSpline MaskedBlockLinear": (
        "`conditional_spline(...).condition(context)`, or zuko"
    ),
    "SamplePosteriorMessenger TraceEnumSample_ELBO BackwardSampleMessenger": (
        "`infer_discrete`, `TraceEnum_ELBO.sample_posterior`"
    ),
    "Dice MultiFrameTensor TrackNonReparam compute_site_dice_factor get_dependent_plate_dims "
    "get_plate_stacks plate_log_prob_sum TraceEinsumEvaluator TraceTreeEvaluator AbstractMCMC "
    "diagnostics_from_stats logger_thread CloneMixin DistributionMeta HiddenMarkovModel "
    "MaskedConstraint QuantizeBernoulli QuantizeCategorical ReparamHandler StateDict "
    "prototype_hide_fn "
    "AutoMessengerMeta vectorize": "the algorithms themselves, of which these are inner parts",
    "index Index": "`Vindex`, or plain indexing",
}

#: The same for modules that ppl lacks or has only in part, by their paths below the package.
ABSENT_MODULES = {
    "contrib.epidemiology contrib.mue contrib.tracking contrib.oed contrib.cevae "
    "contrib.timeseries contrib.funsor": "Pyro itself: ppl leaves these parts of `contrib` out",
    "contrib.bnn contrib.conjugate contrib.randomvariable": (
        "`PyroSample`, the conjugate families and `TransformedDistribution`"
    ),
    "contrib.examples.bart contrib.examples.finance contrib.examples.multi_mnist "
    "contrib.examples.nextstrain contrib.examples.polyphonic_data_loader "
    "contrib.examples.scanvi_data": "your own copy of the data, which ppl does not download",
    "contrib.minipyro": "`ppl` itself",
    "contrib.forecast.util": "`GaussianHMM.prefix_condition`, and the options of `Forecaster`",
    "generic": "the package `pyro-api`, with which ppl can be registered as a backend",
    "logger infer.mcmc.logger": "Python's `logging`",
    "distributions.testing": "SciPy, and the families in `ppl.distributions.testing.fakes`",
    "distributions.torch_patch": "torch as it is, which ppl never patches",
    "distributions.stable_log_prob": "`StudentT`, for heavy tails",
    "optim.multi ops.newton": "`ppl.optim.LBFGS`",
    "ops.contract ops.einsum ops.packed ops.rings": "`TraceEnum_ELBO`, or `opt_einsum`",
    "ops.gaussian ops.gamma_gaussian ops.ssm_gp": "`GaussianHMM`",
    "ops.hessian ops.jit ops.linalg ops.special ops.tensor_utils": (
        "`torch.func`, `torch.linalg`, `torch.special` or `torch.fft`"
    ),
    "ops.arrowhead ops.dual_averaging ops.integrator ops.streaming ops.welford "
    "infer.mcmc.adaptation": "the options of `NUTS` and `HMC`",
    "ops.provenance": "`TraceGraph_ELBO`, which tracks dependencies by itself",
    "distributions.coalescent distributions.one_one_matching distributions.one_two_matching "
    "distributions.spanning_tree": "a subclass of `TorchDistribution`, or `ppl.factor`",
    "infer.reparam.split nn.auto_reg_nn poutine.collapse_messenger": (
        "their main names, or what this page gives in place of them"
    ),
}


def _advice(table: Mapping[str, str], name: str) -> str | None:
    return next((advice for names, advice in table.items() if name in names.split()), None)


def explain_absent_names(namespace: dict[str, Any]) -> None:
    """Gives the module whose ``globals()`` these are a ``__getattr__`` that knows the tables."""
    module, earlier = namespace["__name__"], namespace.get("__getattr__")

    def look_up(name: str) -> Any:
        if home := FORWARDED.get(f"{module}.{name}"):
            return getattr(importlib.import_module(home), name)
        advice = _advice(ABSENT, name) or _advice(ABSENT_HELPERS, name)
        if advice is None and f"{module}.{name}" in ALIASES:
            return importlib.import_module(f"{module}.{name}")
        if advice is None and earlier is not None:
            return earlier(name)
        message = f"module {module!r} has no attribute {name!r}"
        if advice is None:
            raise AttributeError(message)
        message += f". ppl lacks this name of Pyro's; use {advice}."
        # An import statement would replace an AttributeError by a message of its own.
        caller = sys._getframe(1)
        is_import = caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]
        raise (ImportError if is_import else AttributeError)(message)

    namespace["__getattr__"] = look_up
    install_shadowed(namespace)


class _AbsentModules(MetaPathFinder):
    """Comes last, so it is asked only for what has neither a file nor an alias."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        package, _, rest = name.partition(".")
        if package == "ppl" and (advice := _advice(ABSENT_MODULES, rest)):
            # With name= set, `from package import module` would drop this message.
            raise ModuleNotFoundError(f"ppl lacks Pyro's module pyro.{rest}; use {advice}.")


sys.meta_path.append(_AbsentModules())
