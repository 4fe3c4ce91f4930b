"""Seeded random Python loops, which the compiler packs and regroups, against eager torch."""

import random

import pytest
import torch

from ppl.compiler import explain, jit

SHAPES = [(), (), (2,), (3,), (9,), (4, 5), (16, 16)]
UNARY = [torch.tanh, torch.sin, torch.cos, torch.sigmoid, lambda x: -x.abs(), lambda x: x * x]
BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, lambda a, b: a / (2 + b.tanh())]


def random_loop(seed):
    """A loop with parameters for each turn, shared weights, data, and perhaps a recurrence."""
    rng = random.Random(seed)
    shape, turns = SHAPES[seed % len(SHAPES)], rng.randint(40, 70)
    steps = [(rng.choice(UNARY), rng.choice(BINARY), rng.random(), rng.random()) for _ in range(5)]
    is_recurrent, axis, skip = rng.random() < 0.5, rng.choice([0, -1]), rng.choice([3, 1000])
    order = rng.sample(range(turns), turns) if rng.random() < 0.3 else range(turns)

    def function(weight, data, *own):
        weight, *own = (x.detach().requires_grad_() for x in (weight, *own))
        state, loss, path = data[0], 0.0, []
        for t in order:
            values = [own[t], own[t - 1], data[t] + 0.01 * t, state, weight]
            for unary, binary, i, j in steps:
                a, b = (values[int(x * len(values))] for x in (i, j))
                values.append(binary(unary(a), b).tanh())
            new = values[-1] + own[t] * weight
            if len(shape) == 2:
                new = (new @ weight.T @ weight).tanh()
            elif shape and t % skip:
                new = torch.stack([new[i] * new[i - 1].tanh() for i in range(shape[0])])
            state = new.tanh() if is_recurrent else state
            loss = loss + (new - data[t]).square().sum()
            path.append(new)
        stacked = torch.stack(path, axis)
        loss = loss + stacked[::3].sin().sum()
        return stacked.detach(), loss.detach(), *torch.autograd.grad(loss, [weight, *own])

    sizes = [shape, (turns, *shape), *[shape] * turns]
    return function, [torch.randn(size, dtype=torch.float64) / 3 for size in sizes]


@pytest.mark.parametrize("seed", range(21))
def test_values_and_gradients(seed):
    function, inputs = random_loop(seed)
    torch.testing.assert_close(jit(function, strict=True)(*inputs), function(*inputs))


def test_independent_turns_become_one_loop():
    def function(x):
        return sum(((x[t] - t).exp() * x[t]).sin().square() for t in range(400))

    assert sum("exp" in line for line in explain(function, torch.randn(400)).graph) == 400
    assert "".join(explain(function, torch.randn(400)).schedule).count(" exp") == 1


def test_stacks_and_entries_make_no_kernels():
    def function(z):
        for _ in range(20):
            z = z + 0.1 * torch.stack([z[1], -z[0] * z[1]])
        return z

    assert len(explain(function, torch.ones(2)).schedule) == 2


def test_gradient_of_a_weight_in_a_loop_is_one_product():
    def function(weight, x):
        weight = weight.detach().requires_grad_()
        for _ in range(200):
            x = (x @ weight).tanh()
        return torch.autograd.grad(x.sum(), weight)

    schedule = explain(function, torch.eye(16), torch.ones(16, 16)).schedule
    assert sum("serial" in line for line in schedule) == 200 + 199 + 1
