"""``ppl.odeint`` against SciPy and closed forms."""

import numpy as np
import pytest
import torch
from scipy import integrate
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl.infer import MCMC, NUTS, SVI, Trace_ELBO
from ppl.infer.autoguide import AutoNormal

TIMES = torch.tensor([0.0, 0.3, 1.0, 1.5, 2.5, 3.0], dtype=torch.float64)


def hunt(y, t, rates):
    prey, hunters = y
    return (rates[0] - hunters) * prey + t / 10, (rates[1] * prey - 1) * hunters


@pytest.mark.parametrize("times", [TIMES, TIMES.flip(0)], ids=["forwards", "backwards"])
def test_solution_and_gradient_follow_scipy(times):
    def exact(rates):
        return integrate.odeint(hunt, [1.0, 0.5], times, (rates,), rtol=1e-12, atol=1e-12)

    rates, start = (
        torch.tensor([1.2, 0.8]).double().requires_grad_(),
        torch.tensor([1.0, 0.5]).double(),
    )
    path = torch.stack(ppl.odeint(hunt, tuple(start), times, rates, steps=16), -1)
    point = rates.detach().numpy()
    slopes = [(exact(point + h) - exact(point - h)).sum() / 2e-5 for h in 1e-5 * np.eye(2)]
    assert path.detach().numpy() == pytest.approx(exact(point), abs=1e-6)
    assert torch.autograd.grad(path.sum(), rates)[0].tolist() == pytest.approx(slopes, rel=1e-4)


def decay(y, times):
    rate = ppl.sample("rate", dist.LogNormal(0.0, 1.0))
    with ppl.plate("times", len(y)):
        ppl.sample("y", dist.Normal(ppl.odeint(lambda x, t: -rate * x, 1.0, times), 0.05), obs=y)


def test_svi_and_nuts_run_it_natively():
    times = TIMES.float()
    y, grid = (-1.5 * times).exp(), torch.linspace(0.5, 4, 500)[:, None]
    scores = dist.Normal((-grid * times).exp(), 0.05).log_prob(y).sum(1) + dist.LogNormal(
        0.0, 1.0
    ).log_prob(grid[:, 0])
    expected = scores.softmax(0) @ grid[:, 0]
    mcmc, guide = MCMC(NUTS(decay), 2000, 200, disable_progbar=True), AutoNormal(decay)
    mcmc.run(y, times)
    svi = SVI(decay, guide, ppl.optim.Adam(lr=0.005), Trace_ELBO())
    result = svi.run(1500, y, times, compile=True, progress_bar=False)
    assert (
        mcmc.compile_report.compiled
        and result.torch_operators == mcmc.compile_report.torch_operators == ()
    )
    assert_close(mcmc.get_samples()["rate"].mean(), expected, atol=0.03, rtol=0)
    assert_close(guide.median()["rate"], expected, atol=0.08, rtol=0)


@pytest.mark.filterwarnings("ignore::ppl.infer.mcmc.checks.ConvergenceWarning")
@pytest.mark.parametrize("engine", ["call", "nuts", "fit", "svi"])
def test_coarse_steps_are_reported(engine):
    def model():
        rate = ppl.sample("rate", dist.Normal(0.0, 1.0))
        ppl.sample("seen", dist.Normal(rate, 0.1), obs=torch.tensor(8.0))
        ppl.odeint(lambda y, t: -rate * y, 1.0, torch.arange(6.0))

    svi = SVI(model, AutoNormal(model), ppl.optim.Adam(lr=0.05), Trace_ELBO())
    with pytest.warns(RuntimeWarning, match="Raise steps"):
        {
            "call": ppl.poutine.condition(model, {"rate": torch.tensor(8.0)}),
            "nuts": MCMC(NUTS(model), 50, 50, disable_progbar=True).run,
            "fit": lambda: ppl.fit(model, steps=5, progress_bar=False),
            "svi": lambda: svi.run(150, compile=True, progress_bar=False),
        }[engine]()
