"""Constraints, transforms and conditional distributions."""

import pytest
import torch
from scipy import stats
from torch.autograd.functional import jacobian
from torch.testing import assert_close

import ppl.distributions as dist
from ppl.distributions import constraints, transforms
from ppl.distributions.conditional import ConditionalComposeTransformModule


@pytest.mark.parametrize(
    "name",
    [
        "ordered_vector",
        "positive_ordered_vector",
        "softplus_positive",
        "softplus_lower_cholesky",
        "unit_lower_cholesky",
        "corr_matrix",
    ],
)
def test_transform_reaches_its_constraint_and_inverts(name):
    constraint, free = getattr(constraints, name), torch.randn(20, 3, 3).double() / 2
    transform = dist.transform_to(constraint)
    value = transform(free)
    assert constraint.check(value).all()
    assert not constraint.check(-value).any()
    assert_close(transform(transform.inv(value)), value)


@pytest.mark.parametrize(
    "transform",
    [
        transforms.OrderedTransform(),
        dist.biject_to(constraints.positive_ordered_vector),
        dist.biject_to(constraints.corr_matrix),
        transforms.Permute(torch.tensor([2, 0, 1, 5, 3, 4])),
        transforms.LowerCholeskyAffine(
            torch.ones(6).double(), torch.arange(1.0, 37).view(6, 6).tril().double()
        ),
    ],
)
def test_jacobian_of_vector_transform(transform):
    def free_entries(x):
        y = transform(x)
        return y if y.dim() == 1 else y[tuple(torch.tril_indices(4, 4, -1))]

    x = torch.randn(6).double()
    assert_close(transform.inv(transform(x).clone()), x)
    expected = jacobian(free_entries, x).slogdet().logabsdet
    assert_close(transform.log_abs_det_jacobian(x, transform(x)), expected)


@pytest.mark.parametrize(
    "transform", [transforms.CholeskyTransform().inv, transforms.SoftplusLowerCholeskyTransform()]
)
def test_jacobian_of_triangular_transform(transform):
    lower = tuple(torch.tril_indices(3, 3))

    def fill(entries):
        return entries.new_zeros(3, 3).index_put(lower, entries)

    entries = torch.rand(6).double() + 0.5
    expected = jacobian(lambda x: transform(fill(x))[lower], entries).slogdet().logabsdet
    assert_close(transform.log_abs_det_jacobian(fill(entries), transform(fill(entries))), expected)


class Shift(dist.ConditionalTransformModule):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.tensor(2.0))

    def condition(self, context):
        return transforms.AffineTransform(self.slope * context, 1.0)


class Stretch(dist.TransformModule):
    domain = codomain = constraints.real
    bijective = True

    def __init__(self):
        super().__init__(cache_size=1)
        self.scale = torch.nn.Parameter(torch.tensor(3.0))

    def _call(self, x):
        return self.scale * x

    def _inverse(self, y):
        return y / self.scale

    def log_abs_det_jacobian(self, x, y):
        return self.scale.log().expand(x.shape)


def test_conditional_chain_holds_parameters_and_scores():
    chain = ConditionalComposeTransformModule([Stretch(), Shift(), transforms.ExpTransform()])
    assert [parameter.item() for parameter in chain.inv.parameters()] == [3.0, 2.0]
    context = torch.tensor([0.0, 1.0])
    fn = dist.ConditionalTransformedDistribution(dist.Normal(0.0, 1.0), [chain]).condition(context)
    expected = stats.lognorm.logpdf(2.0, 3.0, scale=(2 * context).exp())
    assert fn.log_prob(torch.full((2,), 2.0)).tolist() == pytest.approx(expected)
    assert_close(chain.inv.condition(context)(chain.condition(context)(context)), context)


def test_clear_cache_reaches_nested_transforms():
    chain = dist.ComposeTransformModule(
        [Stretch(), transforms.AffineTransform(0.0, 1.0, cache_size=1)]
    )
    fn = dist.TransformedDistribution(dist.Normal(0.0, 1.0), chain)
    value = fn.sample()
    (scale,) = chain.parameters()
    scale.data.fill_(7.0)
    fn.clear_cache()
    assert fn.log_prob(value).item() == pytest.approx(stats.norm.logpdf(value, scale=7.0))
