"""A start is compared with the stored parameter, and a lazy one is called only once."""

import math
import random
import types

import numpy as np
import pytest
import torch
from torch import zeros

import ppl
from ppl import distributions as dist
from ppl.distributions import constraints
from ppl.infer import SVI, JitTrace_ELBO


class Network(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width


def from_holder(holder):
    return lambda: torch.zeros(holder.width)


def from_data(data):
    return lambda: data.mean(0)


STARTS = {
    "number": lambda k: lambda: torch.randn(k),
    "default": lambda k: lambda size=k: zeros(size),
    "data": lambda k: from_data(torch.ones(7, k)),
    "numpy": lambda k: lambda: np.random.rand(k) / math.sqrt(k),
    "prior": lambda k: lambda: dist.Normal(0.0, 1.0).sample([k]),
    "comprehension": lambda k: lambda: torch.stack([torch.rand(()) for _ in range(k)]),
    "options": lambda k: lambda options={"width": k}: torch.ones(options["width"]),
    "attribute": lambda k: from_holder(types.SimpleNamespace(width=k)),
    "module": lambda k: from_holder(Network(k)),
}


def next_draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_loaded_value_of_another_shape_is_reported_at_the_users_line(start, tmp_path):
    first = ppl.param("centres", start(3)).clone()
    ppl.get_param_store().save(tmp_path / "store")
    ppl.clear_param_store()
    ppl.get_param_store().load(tmp_path / "store")
    ppl.set_rng_seed(1)
    with pytest.warns(UserWarning, match=r"'centres'.*\(5,\).*\(3,\)") as caught:
        assert ppl.param("centres", start(5)).equal(first)
    after = next_draws()
    ppl.set_rng_seed(1)
    assert after == next_draws()
    assert caught[0].filename == __file__


@pytest.mark.parametrize("start", [[0.0] * 5, np.zeros(5), 0.0, torch.zeros(3, 1)], ids=repr)
def test_plain_start_of_another_shape_is_refused(start):
    ppl.param("centres", torch.zeros(3))
    with pytest.raises(ValueError, match="'centres' is declared with shape"):
        ppl.param("centres", start)


def test_scalar_start_between_vectors_of_bounds():
    bounds = constraints.interval(torch.zeros(3), torch.arange(2.0, 5.0))
    for _ in range(2):
        assert ppl.param("level", torch.tensor(1.0), bounds).tolist() == pytest.approx([1] * 3)
    with pytest.raises(ValueError, match="'level' is declared with shape"):
        ppl.param("level", torch.ones(2), bounds)


def test_start_with_an_effect_is_never_called_again():
    calls, count, tally, batches = [], 0, torch.zeros(()), iter(torch.ones(3, 3))
    norm = torch.nn.BatchNorm1d(3)

    def counting():
        nonlocal count
        count += 1
        return torch.zeros(3)

    def adding(total=tally):
        total += 1
        return torch.zeros(3)

    ppl.param("centres", torch.zeros(3))
    with ppl.poutine.trace() as recorder:
        for start in [
            counting,
            adding,
            lambda: calls.append(1) or torch.zeros(3),
            lambda: torch.stack([counting()[0] for _ in range(3)]),
            lambda: tally.add_(1).expand(3),
            lambda: next(batches),
            lambda: norm(torch.ones(2, 3))[0],
            lambda: ppl.sample("draw", dist.Normal(torch.zeros(3), 1.0)),
        ]:
            ppl.param("centres", start)
    assert (calls, count, tally, len(list(batches)), norm.num_batches_tracked) == ([], 0, 0, 3, 0)
    assert list(recorder.trace) == ["centres"]


def test_start_that_works_only_at_first():
    def declare(data):
        return ppl.param("level", lambda: data.mean())

    declare(torch.ones(4))
    assert declare(None) == 1


def test_check_for_a_new_batch_size_keeps_the_compiled_steps():
    def model(batch):
        ppl.factor("fit", -(ppl.param("level", lambda: batch.mean()) - batch).square().sum())

    svi = SVI(model, lambda batch: None, ppl.optim.SGD(lr=0.0), JitTrace_ELBO())
    for size in (4, 4, 3, 3):
        svi.step(torch.ones(size))
    compilations = svi.compile_report.compilations
    svi.step(torch.ones(4))
    assert svi.compile_report.compiled and svi.compile_report.compilations == compilations == 2
