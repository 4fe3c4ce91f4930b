"""``svi.run_epochs``: a step for each batch of any iterable."""

import re
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import ppl
import ppl.distributions as dist
from ppl.infer import SVI, Trace_ELBO
from ppl.infer.autoguide import AutoNormal

DATA = torch.linspace(-1.0, 5.0, 11)
RATE = 0.02


def model(data, shift=0.0):
    level = ppl.param("level", torch.tensor(0.0))
    with ppl.plate("rows", len(DATA), subsample=data):
        ppl.sample("reading", dist.Normal(level + shift, 1.0), obs=data)


def make():
    ppl.clear_param_store()
    return SVI(model, lambda *args, **kwargs: None, ppl.optim.SGD(lr=RATE), Trace_ELBO())


def descend(batches, shift=0.0):
    """The level and the losses, in closed form."""
    level, losses = 0.0, []
    for batch in batches:
        residual = batch.double() - level - shift
        losses.append(len(DATA) * (residual.square().mean().item() + np.log(2 * np.pi)) / 2)
        level += RATE * len(DATA) * residual.mean().item()
    return level, losses


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


def read_only(array):
    array.flags.writeable = False
    return array


SOURCES = {
    "tensors": lambda: DATA.split(4),
    "loader": lambda: DataLoader(TensorDataset(DATA), 4),
    "loader without a length": lambda: DataLoader(Stream(), 4),
    "dicts": lambda: [{"data": batch} for batch in DATA.split(4)],
    "arrays": lambda: np.split(read_only(DATA.numpy().astype(">f4")), [4, 8]),
}


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_epochs_follow_the_gradient_of_each_batch(source, compile):
    result = make().run_epochs(3, SOURCES[source](), shift=1.0, compile=compile, progress_bar=False)
    level, losses = descend(DATA.split(4) * 3, shift=1.0)
    assert ppl.param("level").item() == pytest.approx(level, rel=1e-5)
    assert result.losses.tolist() == pytest.approx(losses, rel=1e-5)
    means = np.reshape(losses, (3, 3)).mean(1)
    assert result.epoch_losses.tolist() == pytest.approx(means, rel=1e-5)
    assert (result.compiled, result.compilations) == (compile, 2 * compile)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 3), st.integers(0, 10), st.sampled_from(sorted(SOURCES)))
def test_skipped_steps_are_the_first_ones(epochs, skip, source):
    batches = SOURCES[source]()
    result = make().run_epochs(epochs, batches, compile=False, progress_bar=False, skip_steps=skip)
    expected = descend((DATA.split(4) * epochs)[skip:])[1]
    assert result.losses.tolist() == pytest.approx(expected, rel=1e-5)


def test_broken_run_resumes_bit_for_bit(tmp_path):
    def noisy(data):
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        with ppl.plate("rows", len(DATA), subsample=data):
            ppl.sample("reading", dist.Normal(level, 1.0), obs=data)

    class Failing(list):
        def __iter__(self):
            for batch in super().__iter__():
                if svi.step_count == 7:
                    raise OSError("The disk is gone.")
                yield batch

    def start():
        ppl.clear_param_store()
        ppl.set_rng_seed(0)
        return SVI(noisy, AutoNormal(noisy), ppl.optim.Adam(lr=0.1), Trace_ELBO())

    options = {"compile": True, "progress_bar": False}
    unbroken = start().run_epochs(4, DATA.split(4), **options).losses
    svi, path = start(), tmp_path / "fit"
    with pytest.raises(OSError, match="disk"):
        svi.run_epochs(4, Failing(DATA.split(4)), checkpoint=path, checkpoint_every=5, **options)
    svi = start()
    svi.load(path)
    resumed = svi.run_epochs(4, DATA.split(4), skip_steps=svi.step_count, **options).losses
    assert resumed.tolist() == unbroken[5:].tolist()


@pytest.mark.parametrize("compile", [False, "auto"])
def test_no_batch_is_kept(compile):
    alive = []

    def batches():
        for _ in range(30):
            assert sum(ref() is not None for ref in alive) <= 1
            batch = torch.randn(4)
            alive.append(weakref.ref(batch.untyped_storage()))
            yield batch

    result = make().run_epochs(1, batches(), compile=compile, progress_bar=False)
    assert (len(result.losses), result.compiled) == (30, bool(compile))


def test_loop_of_short_epochs_comes_to_compile():
    svi = make()
    first, second = (svi.run_epochs(1, [DATA] * 100, progress_bar=False) for _ in range(2))
    assert "does not pay" in first.reason
    assert second.compiled


def test_progress_bar_shows_epoch_steps_and_loss(capsys):
    make().run_epochs(2, DATA.split(4))
    assert re.search(r"epoch 2/2.*6/6.*loss \d", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("epochs", "batches", "message"),
    [
        (2, iter([DATA]), "one epoch uses up"),
        (1, [], "no batches"),
        (1, 5, "must be an iterable"),
        (1, {"data": DATA}, r"pass \[batch\]"),
        ([DATA], 1, "num_epochs"),
    ],
)
def test_bad_batches_change_nothing(epochs, batches, message):
    svi = make()
    with pytest.raises((TypeError, ValueError), match=message):
        svi.run_epochs(epochs, batches, progress_bar=False)
    assert svi.step_count == 0
