"""Probability distributions: all of torch's, callable and maskable, and more."""

from torch.distributions import (
    ExponentialFamily,
    biject_to,
    kl_divergence,
    register_kl,
    transform_to,
)

from ppl.absent import explain_absent_names
from ppl.distributions import constraints, kl, transforms, util
from ppl.distributions.categorical import (
    Categorical,
    Dirichlet,
    DirichletMultinomial,
    Multinomial,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
    OrderedLogistic,
    OrderedProbit,
)
from ppl.distributions.conditional import (
    ConditionalDistribution,
    ConditionalTransform,
    ConditionalTransformedDistribution,
    ConditionalTransformModule,
)
from ppl.distributions.continuous import (
    Beta,
    Cauchy,
    Chi2,
    ContinuousBernoulli,
    Exponential,
    FisherSnedecor,
    Gamma,
    GeneralizedPareto,
    Gumbel,
    HalfCauchy,
    HalfNormal,
    InverseGamma,
    Kumaraswamy,
    Laplace,
    LogNormal,
    Normal,
    Pareto,
    StudentT,
    Uniform,
    VonMises,
    Weibull,
)
from ppl.distributions.counts import (
    Bernoulli,
    BetaBinomial,
    Binomial,
    GammaPoisson,
    Geometric,
    NegativeBinomial,
    NegativeBinomial2,
    Poisson,
)
from ppl.distributions.delta import Delta, Unit
from ppl.distributions.directions import ProjectedNormal
from ppl.distributions.distribution import Distribution
from ppl.distributions.empirical import Empirical
from ppl.distributions.exponential_tails import SkewLogistic, SoftLaplace
from ppl.distributions.fields import ICAR, GaussianRandomWalk, Neighbours, ZeroSumNormal
from ppl.distributions.hmm import DiscreteHMM, GaussianHMM
from ppl.distributions.improper import ImproperUniform
from ppl.distributions.independent_hmm import IndependentHMM
from ppl.distributions.location_scale import (
    AsymmetricLaplace,
    HalfStudentT,
    Logistic,
    SkewNormal,
    TruncatedNormal,
)
from ppl.distributions.mixtures import (
    MaskedMixture,
    MixtureSameFamily,
)
from ppl.distributions.multivariate import (
    LKJ,
    LKJCholesky,
    LogisticNormal,
    LowRankMultivariateNormal,
    MultivariateNormal,
    MultivariateStudentT,
    Wishart,
)
from ppl.distributions.relaxed import (
    RelaxedBernoulli,
    RelaxedBernoulliStraightThrough,
    RelaxedOneHotCategorical,
    RelaxedOneHotCategoricalStraightThrough,
)
from ppl.distributions.structure import has_point_mass
from ppl.distributions.torch_distribution import (
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
    TorchDistribution,
)
from ppl.distributions.torch_transform import ComposeTransformModule, TransformModule
from ppl.distributions.transformed import FoldedDistribution, TransformedDistribution
from ppl.distributions.truncated import Censored, Truncated
from ppl.distributions.validation import (
    enable_validation,
    is_validation_enabled,
    validation_enabled,
)
from ppl.distributions.variants import (
    AffineBeta,
    ExtendedBetaBinomial,
    ExtendedBinomial,
    LKJCorrCholesky,
    LogNormalNegativeBinomial,
    NanMaskedNormal,
)
from ppl.distributions.zeros import (
    HurdleDistribution,
    HurdleGamma,
    HurdleLogNormal,
    HurdleNegativeBinomial2,
    HurdlePoisson,
    ZeroInflatedDistribution,
    ZeroInflatedNegativeBinomial,
    ZeroInflatedNegativeBinomial2,
    ZeroInflatedPoisson,
)

__all__ = [
    "ICAR",
    "LKJ",
    "AffineBeta",
    "AsymmetricLaplace",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "Chi2",
    "ComposeTransformModule",
    "ConditionalDistribution",
    "ConditionalTransform",
    "ConditionalTransformModule",
    "ConditionalTransformedDistribution",
    "ContinuousBernoulli",
    "Delta",
    "Dirichlet",
    "DirichletMultinomial",
    "DiscreteHMM",
    "Distribution",
    "Empirical",
    "ExpandedDistribution",
    "Exponential",
    "ExponentialFamily",
    "ExtendedBetaBinomial",
    "ExtendedBinomial",
    "FisherSnedecor",
    "FoldedDistribution",
    "Gamma",
    "GammaPoisson",
    "GaussianHMM",
    "GaussianRandomWalk",
    "GeneralizedPareto",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "HurdleDistribution",
    "HurdleGamma",
    "HurdleLogNormal",
    "HurdleNegativeBinomial2",
    "HurdlePoisson",
    "ImproperUniform",
    "Independent",
    "IndependentHMM",
    "InverseGamma",
    "Kumaraswamy",
    "LKJCholesky",
    "LKJCorrCholesky",
    "Laplace",
    "LogNormal",
    "LogNormalNegativeBinomial",
    "Logistic",
    "LogisticNormal",
    "LowRankMultivariateNormal",
    "MaskedDistribution",
    "MaskedMixture",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateStudentT",
    "NanMaskedNormal",
    "NegativeBinomial",
    "NegativeBinomial2",
    "Neighbours",
    "Normal",
    "OneHotCategorical",
    "OneHotCategoricalStraightThrough",
    "OrderedLogistic",
    "OrderedProbit",
    "Pareto",
    "Poisson",
    "ProjectedNormal",
    "RelaxedBernoulli",
    "RelaxedBernoulliStraightThrough",
    "RelaxedOneHotCategorical",
    "RelaxedOneHotCategoricalStraightThrough",
    "SkewLogistic",
    "SkewNormal",
    "SoftLaplace",
    "StudentT",
    "TorchDistribution",
    "TransformModule",
    "TransformedDistribution",
    "Truncated",
    "TruncatedNormal",
    "Uniform",
    "Unit",
    "VonMises",
    "Weibull",
    "Wishart",
    "ZeroInflatedDistribution",
    "ZeroInflatedNegativeBinomial",
    "ZeroInflatedNegativeBinomial2",
    "ZeroInflatedPoisson",
    "ZeroSumNormal",
    "biject_to",
    "constraints",
    "enable_validation",
    "has_point_mass",
    "is_validation_enabled",
    "kl",
    "kl_divergence",
    "register_kl",
    "transform_to",
    "transforms",
    "util",
    "validation_enabled",
]

explain_absent_names(globals())
