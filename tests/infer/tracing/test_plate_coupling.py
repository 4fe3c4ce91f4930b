"""A draw outside a plate that reads the draws inside it leaves score-function terms unbiased."""

import itertools
import warnings

import pytest
import torch
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import infer

PRICES = torch.tensor([1.0, 2.0])


def exact_gradient(logits, gain):
    """Of the loss, by summing over both rows' draws. The prior is flat."""
    logits = logits.detach().requires_grad_()
    z = torch.tensor(list(itertools.product([0.0, 1.0], repeat=2)))
    log_q = torch.distributions.Bernoulli(logits=logits).log_prob(z).sum(-1)
    return torch.autograd.grad((log_q.exp() * (log_q - gain(z))).sum(), logits)[0]


def relayed(total):
    return ppl.sample("relay", dist.Delta(total), infer={"is_auxiliary": True})


ROUTES = {
    "pathwise": lambda total: ppl.sample("total", dist.Delta(total)),
    "not pathwise": lambda total: ppl.sample("total", dist.Binomial(total, 1.0)),
    "relayed": lambda total: ppl.sample("total", dist.Delta(relayed(total))),
    "through NumPy": lambda total: ppl.sample("total", dist.Delta(torch.tensor(total.numpy()))),
    "left to the prior": lambda total: None,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("estimator", ["Trace_ELBO", "TraceGraph_ELBO", "TraceEnum_ELBO"])
def test_gradient_counts_the_other_rows(estimator, route):
    logits = torch.tensor([0.3, -0.5], requires_grad=True)

    def guide():
        with ppl.plate("rows", 2):
            z = ppl.sample("z", dist.Bernoulli(logits=logits))
        ROUTES[route](z.sum(-1, keepdim=True))

    def model():
        rows = ppl.plate("rows", 2)
        with rows:
            z = ppl.sample("z", dist.Bernoulli(0.5))
        total = ppl.sample("total", dist.Normal(z.sum(-1, keepdim=True), 1e-3).mask(False))
        with rows:
            ppl.factor("gain", total * PRICES)

    elbo = getattr(infer, estimator)(
        50_000, max_plate_nesting=1, vectorize_particles=True, strict_enumeration_warning=False
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found vars in model but not guide")
        elbo.loss_and_grads(model, guide)
    expected = exact_gradient(logits, lambda z: z.sum(-1) * PRICES.sum())
    assert_close(logits.grad, expected, atol=0.03, rtol=0)


def test_draw_that_reads_no_row_keeps_rows_apart():
    def gradient(other_price):
        logits = torch.zeros(2, requires_grad=True)

        def program(logits):
            with ppl.plate("rows", 2):
                z = ppl.sample("z", dist.Bernoulli(logits=logits))
            ppl.sample("level", dist.Normal(0.0, 1.0))
            return z

        def model():
            z = program(torch.zeros(2))
            with ppl.plate("rows", 2):
                ppl.factor("gain", z + torch.tensor([1.0, other_price]))

        torch.manual_seed(0)
        infer.Trace_ELBO().loss_and_grads(model, lambda: program(logits))
        return logits.grad[0]

    assert gradient(0.0) == gradient(1000.0)
