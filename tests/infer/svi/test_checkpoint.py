import copy
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import ppl
from ppl import distributions as dist
from ppl import optim
from ppl.distributions import constraints
from ppl.infer import SVI, Trace_ELBO
from ppl.infer.autoguide import AutoDiagonalNormal, AutoNormal, init_to_sample
from ppl.nn import PyroModule
from ppl.params.checkpoint import read_checkpoint

VERSION_1 = Path(__file__).with_name("checkpoint_v1.safetensors")
ROWS = torch.linspace(-1, 1, 20)[:, None]


def full_fit(guide_class=AutoNormal):
    """A fit with every kind of state: random set-up, minibatches, buffers and two schedules."""
    net = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1))

    def model():
        ppl.module("net", net)
        noise = ppl.param("noise", lambda: 1 + torch.rand(()), constraints.interval(0.1, 3.0))
        offset = ppl.sample("offset", dist.Normal(0.0, 1.0)) + random.random() + np.random.rand()
        with ppl.plate("rows", 20, subsample_size=5) as batch:
            mean = net(ROWS[batch])[:, 0] + offset
            ppl.sample("y", dist.Normal(mean, noise), obs=ROWS[batch, 0])

    schedule = optim.OneCycleLR(optimizer=optim.Adam, max_lr=0.05, total_steps=1001)
    elbo = Trace_ELBO(kl_weight=lambda step: min(step / 700, 1.0))
    return SVI(model, guide_class(model, init_loc_fn=init_to_sample), schedule, elbo)


def train(svi, steps):
    losses = []
    for _ in range(steps):
        losses.append(svi.step())
        svi.optim.step()
    return losses


def small_fit(name="level", shape=(), optimizer=optim.Adam, constraint=constraints.positive):
    def model():
        level = ppl.param(name, torch.ones(shape), constraint)
        ppl.sample("reading", dist.Normal(level.sum(), 1.0), obs=torch.tensor(3.0))

    return SVI(model, lambda: None, optimizer(lr=0.1), Trace_ELBO())


def snapshot(svi):
    store = ppl.get_param_store().get_state()
    moments = {name: s.get("optimizer", s)["state"] for name, s in svi.optim.get_state().items()}
    return store["params"], store.get("buffers", {}), moments, svi.step_count, torch.get_rng_state()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_500_steps_and_500_more_in_a_new_process(tmp_path):
    svi = full_fit()
    train(svi, 500)
    svi.save(tmp_path / "half")
    train(svi, 500)
    svi.save(tmp_path / "straight")
    script = (
        "import runpy, sys\n"
        "module = runpy.run_path(sys.argv[1])\n"
        "svi = module['full_fit']()\n"
        "svi.load('half')\n"
        "module['train'](svi, 500)\n"
        "svi.save('resumed')\n"
    )
    subprocess.run(
        [sys.executable, "-W", "error", "-c", script, __file__], cwd=tmp_path, check=True
    )
    straight, resumed = (read_checkpoint(tmp_path / name) for name in ("straight", "resumed"))
    assert "store/buffers/net$$$0.running_mean" in straight[0]
    assert_identical(resumed[0], straight[0])
    assert resumed[1]["svi"] == straight[1]["svi"]


@pytest.mark.parametrize("guide_class", [AutoNormal, AutoDiagonalNormal])
@pytest.mark.parametrize("before", ["same", "fresh", "called", "stepped", "saved again"])
def test_load_at_any_time(before, guide_class, tmp_path):
    svi = full_fit(guide_class)
    train(svi, 3)
    svi.save(tmp_path / "fit")
    losses, expected = train(svi, 3), snapshot(svi)
    if before == "saved again":
        ppl.clear_param_store()
        svi = full_fit(guide_class)
        svi.load(tmp_path / "fit")
        svi.save(tmp_path / "fit")
    if before != "same":
        ppl.clear_param_store()
        svi = full_fit(guide_class)
    if before == "called":
        svi.guide()
    if before == "stepped":
        train(svi, 1)
    svi.load(tmp_path / "fit")
    assert train(svi, 3) == losses
    assert_identical(snapshot(svi), expected)


@pytest.mark.parametrize("fresh", [False, True])
def test_module_local_parameters(fresh, tmp_path):
    class Regression(PyroModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1))

        def forward(self):
            mean = self.net(ROWS) + ppl.sample("offset", dist.Normal(0.0, 1.0))
            ppl.sample("y", dist.Normal(mean, 1.0).to_event(2), obs=ROWS)

    def local_fit():
        model = Regression()
        return SVI(model, AutoNormal(model, init_loc_fn=init_to_sample), optim.Adam(), Trace_ELBO())

    with ppl.settings.context(module_local_params=True):
        svi = local_fit()
        svi.step()
        svi.save(tmp_path / "fit")
        expected = [svi.step(), svi.step()], copy.deepcopy(svi.model.state_dict())
        svi = local_fit() if fresh else svi
        svi.load(tmp_path / "fit")
        assert_identical(([svi.step(), svi.step()], svi.model.state_dict()), expected)

        hidden = SVI(lambda: svi.model(), svi.guide, optim.Adam(), Trace_ELBO())
        hidden.step()
        with pytest.raises(ValueError, match="submodule"):
            hidden.save(tmp_path / "fit")


def test_load_after_clearing_the_store(tmp_path):
    svi = full_fit()
    train(svi, 3)
    svi.save(tmp_path / "fit")
    losses = train(svi, 3)
    ppl.clear_param_store()
    svi.load(tmp_path / "fit")
    assert train(svi, 3) == losses


def test_resumed_loss_may_use_autograd(tmp_path):
    def slope(model, guide):
        level = ppl.param("level", torch.tensor(1.0))
        return torch.autograd.grad(level**3, level, create_graph=True)[0]

    first, second = (SVI(print, print, optim.SGD(lr=0.1), slope) for _ in range(2))
    first.step()
    first.save(tmp_path / "fit")
    second.load(tmp_path / "fit")
    assert second.step() == pytest.approx(3 * (1 - 0.1 * 6) ** 2)


def test_checkpoint_from_before_the_first_call(tmp_path):
    def fresh():
        ppl.set_rng_seed(1)  # The network is not in the store yet, so its seed must repeat.
        ppl.clear_param_store()
        return full_fit()

    svi = fresh()
    torch.rand(3)
    svi.save(tmp_path / "fit")
    losses = train(svi, 2)
    svi = fresh()
    svi.load(tmp_path / "fit")
    assert train(svi, 2) == losses


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"name": "other"}, "lacks parameter 'other'"),
        ({"shape": (2,)}, "'level'.*shape"),
        ({"constraint": constraints.real}, "'level'.*constraint"),
        ({"optimizer": optim.SGD}, "Adam.*SGD"),
    ],
)
def test_mismatched_file_changes_nothing(difference, message, tmp_path):
    svi = small_fit()
    svi.step()
    svi.save(tmp_path / "fit")
    ppl.clear_param_store()
    svi = small_fit(**difference)
    svi.step(), svi.step(), torch.rand(1)
    before = snapshot(svi)
    with pytest.raises(ValueError, match=message):
        svi.load(tmp_path / "fit")
    assert_identical(snapshot(svi), before)


def test_mismatch_that_shows_only_at_the_first_call(tmp_path):
    svi = small_fit()
    svi.step()
    svi.save(tmp_path / "fit")
    ppl.clear_param_store()
    svi = small_fit("other")
    svi.load(tmp_path / "fit")
    with pytest.raises(ValueError, match=r"'other'.*strict=False"):
        svi.step()
    svi.load(tmp_path / "fit", strict=False)
    svi.step()
    assert svi.step_count == 2


def test_parts_of_a_checkpoint_load_alone(tmp_path):
    svi = small_fit()
    svi.step()
    svi.save(tmp_path / "fit")
    expected = snapshot(svi)[:3]
    svi.step()
    ppl.get_param_store().load(tmp_path / "fit")
    svi.optim.load(tmp_path / "fit")
    assert_identical(snapshot(svi)[:3], expected)
    ppl.get_param_store().save(tmp_path / "store")
    with pytest.raises(ValueError, match=r"not written by svi\.save"):
        svi.load(tmp_path / "store")


def test_file_of_format_version_1_still_loads():
    """The file is ``small_fit()`` after two steps. Never write it again."""
    svi = small_fit()
    svi.load(VERSION_1)
    svi.step()
    log_level = torch.zeros((), requires_grad=True)
    adam = torch.optim.Adam([log_level], lr=0.1)
    for _ in range(3):
        adam.zero_grad()
        ((log_level.exp() - 3) ** 2 / 2).backward()
        adam.step()
    assert svi.step_count == 3
    torch.testing.assert_close(ppl.param("level"), log_level.exp())


@pytest.mark.parametrize("guide_class", [AutoNormal, AutoDiagonalNormal])
@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize("compile", [False, True])
def test_checkpoint_before_the_first_step_holds_a_module(compile, called, guide_class, tmp_path):
    class Regression(PyroModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def forward(self):
            spread = ppl.param("spread", lambda: 1 + torch.rand(()), constraints.positive)
            mean = self.net(ROWS) + ppl.sample("offset", dist.Normal(0.0, 1.0))
            ppl.sample("y", dist.Normal(mean, spread).to_event(2), obs=ROWS)

    def fresh(seed):
        ppl.set_rng_seed(seed)
        ppl.clear_param_store()
        model = Regression()
        guide = guide_class(model, init_loc_fn=init_to_sample)
        return SVI(model, guide, optim.Adam(), Trace_ELBO(2, vectorize_particles=True))

    svi = fresh(1)
    if called:
        svi.guide()
    svi.save(tmp_path / "fit")
    losses = svi.run(3, compile=compile, progress_bar=False).losses
    svi = fresh(2)
    svi.load(tmp_path / "fit")
    svi.save(tmp_path / "again")
    svi = fresh(3)
    svi.load(tmp_path / "again")
    assert_identical(svi.run(3, compile=compile, progress_bar=False).losses, losses)
