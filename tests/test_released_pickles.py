"""Objects that a release pickled open, and go on working.

To write the fixture of a release, run this file with that release on ``PYTHONPATH``.
"""

import io
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl.infer import MCMC, NUTS, SVI, JitTrace_ELBO, Predictive, autoguide

Y = torch.tensor([1.0, -1.0, 3.0])
GUIDES = [
    "AutoNormal",
    "AutoDelta",
    "AutoMultivariateNormal",
    "AutoLowRankMultivariateNormal",
    "AutoLaplaceApproximation",
]


def model(y=None):
    scale = ppl.sample("scale", dist.LogNormal(0.0, 0.5))
    with ppl.plate("groups", 3):
        level = ppl.sample("level", dist.Normal(0.0, 2.0))
        ppl.sample("y", dist.Normal(level, scale), obs=y)


class Writer(pickle.Pickler):
    def persistent_id(self, item):
        return "model" if item is model else None


class Reader(pickle.Unpickler):
    def persistent_load(self, name):
        return model


def released(name):
    stored = torch.load(Path(__file__).with_name("pickles_v1.pt"))
    return Reader(io.BytesIO(stored[name].numpy().tobytes())).load()


@pytest.mark.parametrize("name", GUIDES)
def test_svi_and_its_guide_train_on(name):
    svi, params, median = released(name)
    ppl.get_param_store().set_state(params)
    assert_close(svi.guide.median(Y), median)
    assert svi.run(5, Y, progress_bar=False).losses.isfinite().all()
    assert svi.step_count == 35


def test_result_of_a_run():
    result, losses = released("result")
    assert_close(result.losses, losses)


def test_predictive():
    assert released("predictive")()["y"].shape == (4, 3)


def test_mcmc_keeps_its_draws_and_runs_again():
    mcmc, samples = released("mcmc")
    assert_close(mcmc.get_samples(), samples)
    assert mcmc.diagnostics()["level"]["r_hat"].shape == (3,)
    with pytest.warns(UserWarning):  # So few draws cannot be trusted.
        mcmc.run(Y)
    assert mcmc.get_samples()["level"].shape == (20, 3)


def test_summary_and_diagnosis():
    summary, mean, diagnosis, trustworthy = released("reports")
    assert summary["scale"]["mean"] == mean and "level[2]" in str(summary)
    assert diagnosis.trustworthy == trustworthy and str(diagnosis)


def test_trace():
    trace, total = released("trace")
    assert_close(trace.log_prob_sum(), total)


def objects():
    for name in GUIDES:
        ppl.clear_param_store()
        svi = SVI(model, getattr(autoguide, name)(model), ppl.optim.Adam(lr=0.1), JitTrace_ELBO())
        result = svi.run(30, Y, progress_bar=False)
        yield name, (svi, ppl.get_param_store().get_state(), svi.guide.median(Y))
    yield "result", (result, result.losses.clone())
    yield "predictive", Predictive(model, guide=svi.guide, num_samples=4)
    mcmc = MCMC(NUTS(model), 20, 20, disable_progbar=True)
    mcmc.run(Y)
    yield "mcmc", (mcmc, mcmc.get_samples())
    fit = ppl.fit(model, Y, seed=0, progress_bar=False)
    summary, diagnosis = fit.summary(), fit.diagnose()
    yield "reports", (summary, summary["scale"]["mean"], diagnosis, diagnosis.trustworthy)
    trace = ppl.poutine.trace(model).get_trace(Y)
    yield "trace", (trace, trace.copy().log_prob_sum())


if __name__ == "__main__":
    pickles = {}
    for name, item in objects():
        Writer(stream := io.BytesIO()).dump(item)
        pickles[name] = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
    torch.save(pickles, sys.argv[1])
