"""Every way through ``map_draws`` gives what a plain loop does."""

import numpy as np
import pytest
import torch

from ppl.common import progress
from ppl.compiler import is_recording
from ppl.compiler.run.rows import Census
from ppl.infer.tracing import draws
from ppl.infer.tracing.draws import map_draws

X = torch.linspace(0, 1, 600).reshape(200, 3)


@pytest.mark.parametrize("way", ["chunks", "native"])
def test_rows_keep_their_places_and_get_their_own_noise(way, monkeypatch):
    monkeypatch.setattr(draws, "_ENTRIES_AT_ONCE", 700)
    monkeypatch.setattr(Census, "favours_compiling", lambda *_: way == "native")

    def run(draw):
        recorded = torch.tensor(is_recording())
        return {"y": draw["x"].mul_(2).cumsum(0), "noise": torch.randn(()), "native": recorded}

    found = map_draws(run, {"x": X}, 200)
    assert torch.allclose(found["y"], 2 * X.cumsum(1)) and X.max() == 1
    assert len(found["noise"].unique()) == 200 and found["native"][-1] == (way == "native")


@pytest.mark.parametrize("state", ["list", "tensor", "generator", "iterator", "print"])
def test_a_function_with_side_effects_runs_for_each_row(state, capsys):
    calls, total, generator, numbers = (
        [],
        torch.zeros(()),
        np.random.default_rng(0),
        iter(range(99)),
    )
    step = {
        "list": lambda: calls.append(0) or len(calls),
        "tensor": lambda: total.add_(1),
        "generator": lambda: generator.random(),
        "iterator": lambda: next(numbers),
        "print": lambda: print("row") or 0,
    }[state]
    found = map_draws(lambda _: {"n": torch.zeros(()) + step()}, {}, 40, parallel=False)["n"]
    assert (capsys.readouterr().out.count("row") if state == "print" else len(found.unique())) == 40


def test_long_work_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_LATE_BAR", 0)
    map_draws(dict, {"x": X}, 200)
    assert not capsys.readouterr().err
    map_draws(dict, {"x": X}, 200, label="predicting")
    assert "predicting" in capsys.readouterr().err
