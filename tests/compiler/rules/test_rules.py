"""Each rule gives what torch's operator gives, forward and backward, with no call into torch."""

import itertools
import math
import random

import pytest
import torch
import torch.distributions as td
import torch.nn.functional as F

from ppl.compiler import jit

INDEX = torch.tensor([2, 0, 2, 1])
PER_ELEMENT = torch.tensor([[1, 0, 4, 4, 2]] * 3)


def assign(x, y):
    z = x.clone()
    z[1, ::2] = y[0, :3]
    z[:, -1] *= 2
    z[z > 1] = 0.5
    z[INDEX[1:], INDEX[:3]] = y[2, :3]
    z.diagonal().add_(1)
    return z.t_()


# Each is a function of two 3 by 5 matrices.
DIFFERENTIABLE = {
    "arithmetic": lambda x, y: [x.add(y, alpha=2), x.sub(y, alpha=3), 1 - x, x / y, 2 / x, -x * y],
    "fused": lambda x, y: [x.addcmul(x, y, value=2), x.addcdiv(x, y), x.lerp(y, x), x.lerp(y, 0.8)],
    "powers": lambda x, y: [*(x.abs() ** p for p in (0, 2, 3, -1, -2, 0.5, -0.5, 1.7, y)), 2**x],
    "division": lambda x, y: [x % y, x.fmod(y), x.div(y, rounding_mode="floor"), x.frac()],
    "rounding": lambda x, y: [x.floor(), x.ceil(), x.round(), x.sign(), x.copysign(y)],
    "extrema": lambda x, y: [x.max(y), x.min(y), x.fmax(y), x.fmin(y), x.clamp(y, y + 1)],
    "circular": lambda x, y: [x.sin(), x.tan(), x.atan2(y), x.tanh().acos(), x.hypot(y), x.asinh()],
    "entropy": lambda x, y: [x.xlogy(y.abs()), torch.special.xlog1py(x, y.abs()), x.abs().rsqrt()],
    "unit": lambda x, y: [x.sigmoid().logit(), x.logit(0.1), torch.special.entr(x.abs())],
    "gamma": lambda x, y: [(x.abs() + 2).mvlgamma(3), x.abs().lgamma(), x.tanh().erfinv()],
    "rectifiers": lambda x, y: [
        F.relu(x),
        F.leaky_relu(x),
        F.hardtanh(x),
        F.selu(x),
        F.elu_(x + 0),
    ],
    "gates": lambda x, y: [
        F.gelu(x),
        F.gelu(x, approximate="tanh"),
        F.mish(x),
        F.softplus(x, 2, 1),
    ],
    "normalise": lambda x, y: [x.softmax(0), x.log_softmax(1), F.layer_norm(x, [5], y[0], y[1])],
    "losses": lambda x, y: [
        F.mse_loss(x, y),
        F.binary_cross_entropy(x.sigmoid(), y.sigmoid().detach(), reduction="sum"),
        F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=y[0].abs().detach()),
    ],
    "moments": lambda x, y: [x.var(), x.std(1, keepdim=True), *torch.var_mean(x, 0), x.nansum(0)],
    "norms": lambda x, y: [x.norm(p, 1) for p in (0, 1, 2, 3, math.inf)] + [x.trace()],
    "peaks": lambda x, y: [x.max(), *x.min(1), x.amax(0), x.argmax(), x.argmin(0, keepdim=True)],
    "scans": lambda x, y: [x.cumsum(0), x.cumprod(1), x.logcumsumexp(1), x.prod(0)],
    "select": lambda x, y: [x[INDEX], x[:, INDEX], x[INDEX, -INDEX], x[None][INDEX * 0, :, INDEX]],
    "gather": lambda x, y: [x.gather(1, PER_ELEMENT), F.embedding(INDEX, x, padding_idx=0)],
    "scatter": lambda x, y: [
        x.scatter_add(1, PER_ELEMENT, y),
        x.scatter(1, PER_ELEMENT[:, :1], y[:, :1]),
        x.index_copy(0, INDEX[1:], y),
        x.index_fill(1, INDEX, 3.0),
        x.index_put((INDEX,), y[0], accumulate=True),
        x.masked_fill(y > 0, 2.0),
    ],
    "join": lambda x, y: [torch.cat([x, x[:0], y]), torch.stack([x, y], -1), x.repeat(2, 1, 2)],
    "pad": lambda x, y: [F.pad(x, (2, -1, 0, 1), value=3.0), x.roll(4), x.unbind(1)[2]],
    "triangles": lambda x, y: [x.tril(1), x.triu(), x.diag_embed(1), x.diag(-1), x.diagonal(2)],
    "products": lambda x, y: [x @ y.T, x[None] @ y.T[None], F.linear(x, y, x[:, 0]), x[0] @ y[0]],
    "triangular": lambda x, y: [
        torch.linalg.cholesky(x @ x.T),
        torch.linalg.cholesky(torch.stack([x @ x.T, y @ y.T]), upper=True),
        *(
            torch.linalg.solve_triangular(
                x[:, :3],
                y if left else y.T.expand(2, 5, 3),
                upper=upper,
                left=left,
                unitriangular=unit,
            )
            for upper, left, unit in itertools.product([False, True], repeat=3)
        ),
    ],
    "assign": assign,
    "mixed dtypes": lambda x, y: [x.float() * y[0, 0], x.float() + y, x * INDEX[0], x * (y > 0)],
}
EXACT = {
    "integers": lambda a, b: [a + b, a * b, -a, a.abs(), a // b, a % b, a.fmod(b), a**2, a / b],
    "bits": lambda a, b: [a & b, a | b, a ^ b, ~a, a.logical_and(b), a.logical_not(), a.sign()],
    "compare": lambda a, b: [a < b, a >= 2.5, a == b.float(), a != 0, a.isinf(), a.max(b)],
    "reduce": lambda a, b: [a.sum(), a.cumsum(0), a.max(), a.argmin(), a.any(), a.count_nonzero()],
    "bools": lambda a, b: [(a > 0) + (b > 1), (a > 0) * (b > 1), (a > 0).max(), (a > b).sum()],
    "casts": lambda a, b: [a.bool(), a.to(torch.int8), a.long(), (a * 0.75).int(), a.double()],
    "search": lambda a, b: [
        (a > 0).nonzero(),
        (a[:, None] > b).nonzero(),
        a[a > b],
        torch.bucketize(a, torch.tensor([-1.5, 0.0, 4.0])),
        torch.tril_indices(4, 3, -1),
        torch.triu_indices(2, 5, 1),
        *a.aminmax(),
    ],
    "create": lambda a, b: [
        torch.arange(9, 0, -2),
        torch.arange(0, 1, 0.25),
        torch.eye(2, 3),
        torch.full_like(a, 3),
        a.new_ones(2),
        torch.searchsorted(INDEX.cumsum(0), a.long(), right=True),
    ],
}


def with_gradients(function):
    def run(*inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        results = []
        for output in list(function(*inputs)):
            results.append(output.detach())
            if output.requires_grad:
                total = output.sin().sum()
                results += torch.autograd.grad(total, inputs, retain_graph=True, allow_unused=True)
        return results

    return run


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_and_gradients(name):
    inputs = torch.randn(2, 3, 5, dtype=torch.float64)
    function = with_gradients(DIFFERENTIABLE[name])
    torch.testing.assert_close(jit(function, strict=True)(*inputs), function(*inputs))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
@pytest.mark.parametrize("name", EXACT)
def test_integers_and_bools(name, dtype):
    a = torch.randint(-9 * dtype.is_signed, 9, (19,), dtype=dtype)
    b = torch.tensor([3, -2, 1, -1, 7] * 4)[1:].to(dtype)
    torch.testing.assert_close(jit(EXACT[name], strict=True)(a, b), EXACT[name](a, b))


def test_in_place_forms_round_only_their_result():
    def function(x, counts):
        quotients = counts.clone().div_(300 + counts.long(), rounding_mode="floor")
        return x.clone().sub_(x.double() + 1e-9), quotients

    args = torch.ones(3), torch.tensor([-100, 50], dtype=torch.int8)
    torch.testing.assert_close(jit(function)(*args), function(*args), rtol=1e-5, atol=0)


def test_foreach_turn_sees_what_an_earlier_one_wrote():
    def function(x):
        pair = [x.clone(), x + 1]
        torch._foreach_add_(pair, pair[::-1])
        return torch.cat(pair)

    assert jit(function)(torch.ones(1)).tolist() == [3, 5]


def test_non_finite_operands():
    def function(x, y):
        return [
            *(x.max(y), x.min(y), x.logaddexp(y), x.xlogy(y), x * 0, x**y, x // y, x % y),
            *(x.nan_to_num(), x.isneginf(), x.signbit(), x.clamp(-1, 1), x.relu(), x.sign()),
            *((x + y).logsumexp(0), *(x + y).max(1), F.softplus(x), (x + y).softmax(1)),
        ]

    x = torch.tensor([0.0, -0.0, 1.5, -2.0, math.inf, -math.inf, math.nan])
    args = x[:, None], x
    torch.testing.assert_close(jit(function, strict=True)(*args), function(*args), equal_nan=True)


FAMILIES = {
    "Normal": lambda a, b: td.Normal(a, b),
    "Laplace": lambda a, b: td.Laplace(a, b),
    "Gamma": lambda a, b: td.Gamma(a, b),
    "Beta": lambda a, b: td.Beta(a, b),
    "Dirichlet": lambda a, b: td.Dirichlet(a + b),
    "Bernoulli": lambda a, b: td.Bernoulli(logits=a - b),
    "Binomial": lambda a, b: td.Binomial(torch.tensor(7.0), logits=a - b),
    "Categorical": lambda a, b: td.Categorical(a * b),
    "Poisson": lambda a, b: td.Poisson(a * b),
    "Gumbel": lambda a, b: td.Gumbel(a, b),
    "LogNormal": lambda a, b: td.LogNormal(a, b),
    "Pareto": lambda a, b: td.Pareto(a / 10, b),
    "Uniform": lambda a, b: td.Uniform(-a, b),
    "MultivariateNormal": lambda a, b: td.MultivariateNormal(a, scale_tril=b.outer(a).tril()),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_density_and_divergence(name):
    family, inputs = FAMILIES[name], torch.rand(2, 4, dtype=torch.float64) + 1
    value = family(*inputs).sample((3,))
    function = with_gradients(
        lambda a, b: [
            family(a, b).log_prob(value),
            td.kl_divergence(family(a, b), family(a + 0 * b, b)),
        ]
    )
    torch.testing.assert_close(jit(function, strict=True)(*inputs), function(*inputs))


@pytest.mark.parametrize(
    "constraint", ["simplex", "corr_cholesky", "lower_cholesky", "unit_interval", "positive"]
)
def test_transforms(constraint):
    def forward(x):
        transform = td.transform_to(getattr(td.constraints, constraint))
        if constraint != "lower_cholesky":
            transform = td.biject_to(getattr(td.constraints, constraint))
            return [transform(x), transform.log_abs_det_jacobian(x, transform(x))]
        return [transform(x)]

    x, function = torch.randn(3, 3, dtype=torch.float64), with_gradients(forward)
    torch.testing.assert_close(jit(function)(x), function(x))


def test_operators_without_a_rule_run_in_torch():
    def function(x):
        tril = torch.linalg.cholesky(x @ x.T + torch.eye(60))
        image = F.conv1d(x[None], x[:2, :, None])
        return [
            tril.logdet(),
            image,
            x.sort(1).values,
            x.half().exp(),
            x.T.clone().renorm_(2, 0, 1),
        ]

    x, function = torch.randn(60, 60) / 8, with_gradients(function)
    compiled = jit(function)
    for given in (x, x.flip(0)):
        torch.testing.assert_close(compiled(given), function(given), rtol=1e-3, atol=1e-3)
    assert compiled.report.compiled
    assert {"aten.convolution.default", "aten.sort.default"} <= set(compiled.report.torch_operators)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("columns", [3, 17, 54, 64, 65, 100, 1000])
@pytest.mark.parametrize("rows", [5, 70, 6001])
def test_sums_over_rows_and_columns_of_every_width(rows, columns, dtype):
    def sums(x, b, g, index):
        cube = x.expand(2, rows, columns) * torch.tensor([1, 2])[:, None, None]
        return x @ b, x.T @ g, x.sum(), x.amax(0), cube.sum(1), cube.sum((0, 1)), x[index] @ b

    # Small whole numbers add up exactly in any order.
    args = [
        torch.randint(-3, 4, shape).to(dtype) for shape in ((rows, columns), (columns,), (rows,))
    ]
    args.append(torch.randint(rows, (40,)))
    torch.testing.assert_close(jit(sums, strict=True)(*args), sums(*args), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("rows", "inner", "columns"),
    [
        (128, 400, 40),
        (67, 77, 53),
        (301, 9, 70),
        (1001, 130, 11),
        (5, 100, 7),
        (700, 200, 2),
        (16, 16, 19),
        (13, 40, 49),
        (50, 35, 133),
        (9, 300, 170),
    ],
)
def test_blocked_products_in_every_layout(rows, inner, columns, dtype):
    def products(a, b, bias):
        lefts = a, a.T.contiguous().T, torch.cat([a, a], 1)[:, ::2]
        return [torch.addmm(bias, x, y) for x in lefts for y in (b, b.T.contiguous().T)]

    shapes = (rows, inner), (inner, columns), (columns,)
    args = [torch.randint(-3, 4, shape).to(dtype) for shape in shapes]
    args[0][-1, -1] = math.inf  # Must spoil its own row alone.
    found = jit(products, strict=True)(*args)
    torch.testing.assert_close(found, products(*args), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sizes", [(8, 100, 50, 50), (3, 10, 1000, 50), (2, 40, 33, 5)])
def test_batches_of_products(sizes):
    def products(a, b):
        return a @ b, b.mT @ a.mT, a @ b.mT.contiguous().mT, torch.bmm(a, b[:1].expand_as(b))

    batch = sizes[0]
    args = [torch.randint(-3, 4, (batch, *shape)).float() for shape in (sizes[1:3], sizes[2:])]
    torch.testing.assert_close(jit(products, strict=True)(*args), products(*args), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(12))
def test_convolutions_and_their_gradients(seed):
    rng = random.Random(seed)
    dims, is_transposed = 1 + seed % 2, seed % 4 > 1
    kind = getattr(torch.nn, f"Conv{'Transpose' * is_transposed}{dims}d")
    kernel, stride, dilation = ([rng.randint(1, most) for _ in range(dims)] for most in (4, 3, 2))
    extra = {"output_padding": [s - 1 for s in stride]} if is_transposed else {}
    channels = rng.choice([1, 3, 8]), rng.choice([1, 2, 9])
    layer = kind(*channels, kernel, stride, seed % 3, dilation=dilation, bias=seed < 8, **extra)
    layer.double()

    def function(x):
        x = x.detach().requires_grad_()
        y = layer(x).tanh()
        return y.detach(), *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    x = torch.randn(rng.choice([8, 11]), channels[0], *[9, 12][:dims], dtype=torch.float64)
    torch.testing.assert_close(jit(function, strict=True)(x), function(x))
