"""Seeded random programs give the values and gradients that eager torch gives."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import ppl
from ppl.compiler import jit

# Extents on both sides of a vector's width, and large enough for tiles and threads.
SHAPES = [
    (),
    (0, 3),
    (1,),
    (7,),
    (16,),
    (37,),
    (5, 3),
    (3, 70),
    (70, 3),
    (9, 33),
    (2, 5, 18),
    (4, 1, 6),
    (40_001,),
    (1_100, 54),
    (4, 9_000),
    (65, 20, 31),
]
UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.sin,
    torch.abs,
    torch.neg,
    torch.erf,
    F.softplus,
    F.logsigmoid,
    F.elu,
    lambda x: x.clamp(-0.5, 0.7),
    lambda x: (x * x + 0.5).log(),
    lambda x: (x * x + 0.5).sqrt(),
    lambda x: (x.abs() + 0.5).lgamma(),
    lambda x: (-x * x).exp(),
    lambda x: 2 - 0.5 * x,
]
BINARY = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.logaddexp,
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.where(a > 0.123, a, b),
    lambda a, b: torch.lerp(a, b, 0.3),
]


def overwrite(x, axis, rng):
    y = x.clone()
    half = y.narrow(axis, rng.randint(0, x.shape[axis] // 2), x.shape[axis] // 2)
    half.mul_(0.5).add_(1)
    return y


def shuffle(x, axis, rng):
    size = x.shape[axis]
    index = (torch.arange(size) * rng.randint(1, 5) + rng.randint(0, 3)) % size
    return x[(slice(None),) * axis + (index - size * rng.randint(0, 1),)]


def pool(x, axis, rng):
    groups = torch.arange(x.shape[axis]) % 3
    totals = x.new_zeros((*x.shape[:axis], 3, *x.shape[axis + 1 :])).index_add(axis, groups, x)
    return totals.index_select(axis, groups) / x.shape[axis]


def project(x, axis, rng):
    x = x.movedim(axis, -1)
    weights = torch.linspace(-1, 1, x.shape[-1], dtype=x.dtype) / x.shape[-1]
    return (x * (x @ weights).unsqueeze(-1).tanh()).movedim(-1, axis)


ALONG_AXIS = [
    lambda x, axis, rng: x.mean(axis, keepdim=True),
    lambda x, axis, rng: x.logsumexp(axis, keepdim=True),
    lambda x, axis, rng: x.softmax(axis),
    lambda x, axis, rng: x.cumsum(axis) / x.shape[axis],
    lambda x, axis, rng: x.flip(axis),
    lambda x, axis, rng: x.roll(rng.randint(-3, 3), axis),
    lambda x, axis, rng: x.select(axis, rng.randrange(x.shape[axis])).unsqueeze(axis),
    lambda x, axis, rng: torch.cat(x.split(x.shape[axis] // 2 + 1, axis)[::-1], axis),
    lambda x, axis, rng: x.transpose(axis, -1).reshape(x.shape),
    lambda x, axis, rng: x.flatten().sin().view(x.shape),
    lambda x, axis, rng: x.mean().expand(x.shape),
    overwrite,
    shuffle,
    pool,
    project,
]


def program(seed):
    def run(*inputs):
        rng = random.Random(seed)
        inputs = [x.detach().requires_grad_() for x in inputs]
        values = list(inputs)
        for _ in range(12):
            x, kind = rng.choice(values[-4:]), rng.random()
            if kind < 0.45 and x.ndim and x.numel():
                values.append(rng.choice(ALONG_AXIS)(x, rng.randrange(x.ndim), rng))
            elif kind < 0.7:
                values.append(rng.choice(UNARY)(x))
            else:
                values.append(rng.choice(BINARY)(x, rng.choice(values)))
        total = sum(value.sin().sum() for value in values[-3:])
        grads = torch.autograd.grad(total, inputs, allow_unused=True, materialize_grads=True)
        return [value.detach() for value in (*values[-2:], total, *grads)]

    return run


def random_inputs(seed, dtype):
    shape = SHAPES[seed % len(SHAPES)]
    generator = torch.Generator().manual_seed(seed)
    dense, backwards = (
        torch.randn(size, dtype=dtype, generator=generator) for size in (shape, shape[::-1])
    )
    strided = torch.randn((*shape[-1:], 2), dtype=dtype, generator=generator)[..., 1]
    return dense, backwards.permute(list(range(len(shape)))[::-1]), strided


@pytest.mark.parametrize("seed", range(64))
def test_values_and_gradients(seed):
    inputs = random_inputs(seed, torch.float64)
    actual = jit(program(seed), strict=True)(*inputs)
    torch.testing.assert_close(actual, program(seed)(*inputs), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("seed", range(100, 132))
def test_single_precision_is_as_accurate_as_torch(seed):
    inputs = random_inputs(seed, torch.float32)
    exact = program(seed)(*(x.double() for x in inputs))
    results = zip(
        jit(program(seed), strict=True)(*inputs), program(seed)(*inputs), exact, strict=True
    )
    for ours, torchs, truth in results:
        assert ours.dtype == torch.float32
        allowed = 5 * (torchs - truth).norm() + 1e-5 * (truth.norm() + truth.numel() ** 0.5)
        assert (ours - truth).norm() <= allowed + 1e-7 * inputs[0].numel()


@pytest.mark.parametrize("seed", [s for s in range(200, 232) if 2 < s % len(SHAPES) < 12])
def test_nan_and_infinity_spread_as_in_torch(seed):
    inputs = random_inputs(seed, torch.float64)
    inputs[0].view(-1)[seed % 3] = [math.nan, math.inf, -math.inf][seed % 3]
    actual = jit(program(seed), strict=True)(*inputs)
    torch.testing.assert_close(actual, program(seed)(*inputs), equal_nan=True)


@pytest.mark.parametrize("seed", range(300, 332))
def test_as_an_fx_graph(seed):
    inputs = random_inputs(seed, torch.float64)
    with ppl.settings.context(backend="fx"):
        actual = jit(program(seed), strict=True)(*inputs)
    torch.testing.assert_close(actual, program(seed)(*inputs), rtol=1e-9, atol=1e-9)
