"""Torch's distributions, with ppl's methods."""

import torch.distributions as td

from ppl.distributions.torch_distribution import TorchDistribution


class Bernoulli(td.Bernoulli, TorchDistribution):
    """See :class:`torch.distributions.Bernoulli`."""


class Beta(td.Beta, TorchDistribution):
    """See :class:`torch.distributions.Beta`."""


class Binomial(td.Binomial, TorchDistribution):
    """See :class:`torch.distributions.Binomial`."""


class Categorical(td.Categorical, TorchDistribution):
    """See :class:`torch.distributions.Categorical`."""


class Cauchy(td.Cauchy, TorchDistribution):
    """See :class:`torch.distributions.Cauchy`."""


class Chi2(td.Chi2, TorchDistribution):
    """See :class:`torch.distributions.Chi2`."""


class ContinuousBernoulli(td.ContinuousBernoulli, TorchDistribution):
    """See :class:`torch.distributions.ContinuousBernoulli`."""


class Dirichlet(td.Dirichlet, TorchDistribution):
    """See :class:`torch.distributions.Dirichlet`."""


class Exponential(td.Exponential, TorchDistribution):
    """See :class:`torch.distributions.Exponential`."""


class FisherSnedecor(td.FisherSnedecor, TorchDistribution):
    """See :class:`torch.distributions.FisherSnedecor`."""


class Gamma(td.Gamma, TorchDistribution):
    """See :class:`torch.distributions.Gamma`."""


class GeneralizedPareto(td.GeneralizedPareto, TorchDistribution):
    """See :class:`torch.distributions.GeneralizedPareto`."""


class Geometric(td.Geometric, TorchDistribution):
    """See :class:`torch.distributions.Geometric`."""


class Gumbel(td.Gumbel, TorchDistribution):
    """See :class:`torch.distributions.Gumbel`."""


class HalfCauchy(td.HalfCauchy, TorchDistribution):
    """See :class:`torch.distributions.HalfCauchy`."""


class HalfNormal(td.HalfNormal, TorchDistribution):
    """See :class:`torch.distributions.HalfNormal`."""


class InverseGamma(td.InverseGamma, TorchDistribution):
    """See :class:`torch.distributions.InverseGamma`."""


class Kumaraswamy(td.Kumaraswamy, TorchDistribution):
    """See :class:`torch.distributions.Kumaraswamy`."""


class LKJCholesky(td.LKJCholesky, TorchDistribution):
    """See :class:`torch.distributions.LKJCholesky`."""


class Laplace(td.Laplace, TorchDistribution):
    """See :class:`torch.distributions.Laplace`."""


class LogNormal(td.LogNormal, TorchDistribution):
    """See :class:`torch.distributions.LogNormal`."""


class LogisticNormal(td.LogisticNormal, TorchDistribution):
    """See :class:`torch.distributions.LogisticNormal`."""


class LowRankMultivariateNormal(td.LowRankMultivariateNormal, TorchDistribution):
    """See :class:`torch.distributions.LowRankMultivariateNormal`."""


class MixtureSameFamily(td.MixtureSameFamily, TorchDistribution):
    """See :class:`torch.distributions.MixtureSameFamily`."""


class Multinomial(td.Multinomial, TorchDistribution):
    """See :class:`torch.distributions.Multinomial`."""


class MultivariateNormal(td.MultivariateNormal, TorchDistribution):
    """See :class:`torch.distributions.MultivariateNormal`."""


class NegativeBinomial(td.NegativeBinomial, TorchDistribution):
    """See :class:`torch.distributions.NegativeBinomial`."""


class Normal(td.Normal, TorchDistribution):
    """See :class:`torch.distributions.Normal`."""


class OneHotCategorical(td.OneHotCategorical, TorchDistribution):
    """See :class:`torch.distributions.OneHotCategorical`."""


class OneHotCategoricalStraightThrough(td.OneHotCategoricalStraightThrough, TorchDistribution):
    """See :class:`torch.distributions.OneHotCategoricalStraightThrough`."""


class Pareto(td.Pareto, TorchDistribution):
    """See :class:`torch.distributions.Pareto`."""


class Poisson(td.Poisson, TorchDistribution):
    """See :class:`torch.distributions.Poisson`."""


class RelaxedBernoulli(td.RelaxedBernoulli, TorchDistribution):
    """See :class:`torch.distributions.RelaxedBernoulli`."""


class RelaxedOneHotCategorical(td.RelaxedOneHotCategorical, TorchDistribution):
    """See :class:`torch.distributions.RelaxedOneHotCategorical`."""


class StudentT(td.StudentT, TorchDistribution):
    """See :class:`torch.distributions.StudentT`."""


class TransformedDistribution(td.TransformedDistribution, TorchDistribution):
    """See :class:`torch.distributions.TransformedDistribution`."""


class Uniform(td.Uniform, TorchDistribution):
    """See :class:`torch.distributions.Uniform`."""


class VonMises(td.VonMises, TorchDistribution):
    """See :class:`torch.distributions.VonMises`."""


class Weibull(td.Weibull, TorchDistribution):
    """See :class:`torch.distributions.Weibull`."""


class Wishart(td.Wishart, TorchDistribution):
    """See :class:`torch.distributions.Wishart`."""
