"""The names of Pyro 1.9 that ppl lacks, so that asking for one says what to use in its place."""

import dis
import importlib
import sys
from typing import Any

from ppl.aliases import ALIASES

#: From names, separated by spaces, to advice. ``docs/from-pyro.md`` shows the same table.
ABSENT = {
    "iarange irange": "`ppl.plate`",
    "barrier": "the value itself, since ppl has no lazy values",
    "log": "Python's `logging`",
    "AffineBeta": "`TransformedDistribution(Beta(a, b), AffineTransform(loc, scale))`",
    "AVFMultivariateNormal OMTMultivariateNormal": "`MultivariateNormal`",
    "ExtendedBinomial ExtendedBetaBinomial": "`Binomial` or `BetaBinomial` under a mask",
    "GaussianScaleMixture MixtureOfDiagNormals MixtureOfDiagNormalsSharedCovariance": (
        "`MixtureSameFamily`, or an enumerated site"
    ),
    "GammaGaussianHMM GaussianMRF IndependentHMM LinearHMM": (
        "`GaussianHMM`, which takes batches, or a loop over latent states"
    ),
    "GroupedNormalNormal LogNormalNegativeBinomial": "a latent effect in a plate",
    "LKJCorrCholesky": "`LKJCholesky`",
    "NanMaskedNormal NanMaskedMultivariateNormal": '`ppl.sample(..., missing="skip")`',
    "ProjectedNormal VonMises3D sphere Normalize": "a normal vector, divided by its length",
    "SineBivariateVonMises SineSkewed": "`VonMises`",
    "SkewLogistic SoftAsymmetricLaplace SoftLaplace": "`Logistic` or `AsymmetricLaplace`",
    "Stable StableWithLogProb": "`StudentT`, for heavy tails",
    "CoalescentRateLikelihood CoalescentTimes CoalescentTimesWithRate OneOneMatching "
    "OneTwoMatching Rejector SpanningTree TruncatedPolyaGamma": (
        "a subclass of `TorchDistribution`, or `ppl.factor`"
    ),
    "corr_cholesky_constraint CorrLCholeskyTransform": "`corr_cholesky`, `CorrCholeskyTransform`",
    "AffineAutoregressive AffineCoupling ConditionalAffineAutoregressive ConditionalAffineCoupling "
    "ConditionalSpline ConditionalSplineAutoregressive SplineAutoregressive SplineCoupling": (
        "the function of that name in lower case, such as `affine_autoregressive`"
    ),
    "BlockAutoregressive NeuralAutoregressive ConditionalNeuralAutoregressive Polynomial "
    "block_autoregressive neural_autoregressive conditional_neural_autoregressive polynomial": (
        "`zuko.flows.NAF` or `zuko.flows.SOSPF`, in `FlowDistribution` or `AutoNormalizingFlow`"
    ),
    "BatchNorm GeneralizedChannelPermute Householder MatrixExponential Planar Radial Sylvester "
    "ConditionalGeneralizedChannelPermute ConditionalHouseholder ConditionalMatrixExponential "
    "ConditionalPlanar ConditionalRadial batchnorm generalized_channel_permute householder "
    "matrix_exponential planar radial sylvester conditional_generalized_channel_permute "
    "conditional_householder conditional_matrix_exponential conditional_planar "
    "conditional_radial": "`affine_coupling` or `spline_coupling`, with `permute` between layers",
    "ELUTransform LeakyReLUTransform elu leaky_relu": "`SoftplusTransform` or `spline`",
    "PositivePowerTransform": "`PowerTransform`",
    "SimplexToOrderedTransform": "`OrderedTransform`",
    "DiscreteCosineTransform HaarTransform DiscreteCosineReparam HaarReparam UnitJacobianReparam "
    "DCTAdam": "independent increments and their `cumsum`, or `GaussianHMM`",
    "AutoRegressiveNN ConditionalAutoRegressiveNN MaskedLinear": "`zuko.nn.MaskedMLP`",
    "AutoMessenger AutoNormalMessenger": "`AutoNormal`",
    "AutoHierarchicalNormalMessenger AutoRegressiveMessenger": (
        "`AutoNormal` on a model under `AutoReparam`"
    ),
    "AutoGaussian AutoStructured": "`AutoLowRankMultivariateNormal`, or an `AutoGuideList`",
    "mean_field_entropy": 'the sum of `site["fn"].entropy()` over a trace of the guide',
    "MinimalReparam SplitReparam": "the model as it is",
    "StructuredReparam": "`NeuTraReparam`",
    "GumbelSoftmaxReparam LatentStableReparam LinearHMMReparam ProjectedNormalReparam "
    "StableReparam StudentTReparam SymmetricStableReparam": (
        "`LocScaleReparam`, `TransformReparam` or a subclass of `Reparam`"
    ),
    "ConjugateReparam collapse": "`BetaBinomial`, `GammaPoisson` or `DirichletMultinomial`",
    "CSIS ReweightedWakeSleep TraceTailAdaptive_ELBO": "`RenyiELBO`",
    "TraceTMC_ELBO": '`TraceEnum_ELBO`, with `"num_samples"` in a site\'s `infer`',
    "EnergyDistance Trace_MMD": "a function as the `loss` of `SVI`",
    "SVGD IMQSteinKernel RBFSteinKernel": "`NUTS`, or `AutoIAFNormal`",
    "StreamingMCMC": "`MCMC`",
    "ArrowheadMassMatrix BlockMassMatrix": "the `full_mass` option of `NUTS`",
    "TracePredictive": "`Predictive`",
    "WeighedPredictive MHResampler": "`Importance`",
    "HorovodOptimizer": "`SVI(..., distributed=True)`",
    "LRScheduler": "`PyroLRScheduler`",
}


def explain_absent_names(namespace: dict[str, Any]) -> None:
    """Gives the module whose ``globals()`` these are a ``__getattr__`` that knows the table."""
    module, earlier = namespace["__name__"], namespace.get("__getattr__")

    def look_up(name: str) -> Any:
        if f"{module}.{name}" in ALIASES:
            return importlib.import_module(f"{module}.{name}")
        advice = next((advice for names, advice in ABSENT.items() if name in names.split()), None)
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
