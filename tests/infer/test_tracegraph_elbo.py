"""Provenance leaves out only the costs that a draw cannot reach; baselines learn the rest."""

import pytest
import torch
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl.infer import TraceGraph_ELBO

TABLE = torch.tensor([0.0, 3.0])


def written_through_a_view(z):
    buffer = torch.zeros(2)
    view = buffer[:1]
    buffer[0] += 3 * z
    return view.sum()


ROUTES = {
    "arithmetic": lambda z: 3 * z,
    "index": lambda z: TABLE[z.long()],
    "branch": lambda z: TABLE[1] if z else TABLE[0],
    "item": lambda z: torch.tensor(3 * z.item()),
    "numpy": lambda z: torch.tensor(3 * z.numpy()),
    "list": lambda z: torch.tensor([z, z, z]).sum(),
    "slice": lambda z: 3.0 * len(TABLE[: z.long()]),
    "shape": lambda z: 1.5 * len(TABLE[z.bool().expand(2)]),
    "write": written_through_a_view,
}


def gradient(cost, seed, baseline=None):
    """With the guide equal to the prior at even odds, the gradient is -(z - 1/2) * cost."""
    logit, draws = torch.tensor(0.0, requires_grad=True), []

    def guide():
        infer = {"baseline": baseline or {}}
        draws.append(ppl.sample("z", dist.Bernoulli(logits=logit), infer=infer))

    def model():
        ppl.factor("earlier", torch.tensor(100.0))
        ppl.factor("gain", cost(ppl.sample("z", dist.Bernoulli(0.5))))

    torch.manual_seed(seed)
    loss = TraceGraph_ELBO().loss_and_grads(model, guide)
    assert loss == pytest.approx(-100 - float(cost(draws[0])))
    return draws[0].item(), logit.grad.item()


@pytest.mark.parametrize("route", ROUTES)
def test_dependency_is_found_on_every_route(route):
    found = dict(gradient(ROUTES[route], seed) for seed in range(6))
    assert found == pytest.approx({0.0: 0.0, 1.0: -1.5}, abs=1e-5)


def test_later_unrelated_cost_is_left_out():
    def cost(z):
        dist.Normal(z, 1.0 + z)  # Validation reads z, but steers nothing.
        return z.new_tensor(50.0)

    assert gradient(cost, 0)[1] == pytest.approx(0.0, abs=1e-5)


def test_draw_outside_a_plate_passes_influence_to_every_row():
    logits = torch.zeros(2, requires_grad=True)

    def guide():
        with ppl.plate("rows", 2):
            z = ppl.sample("z", dist.Bernoulli(logits=logits))
        ppl.sample("total", dist.Delta(z.sum(-1, keepdim=True)))

    def model():
        total = ppl.sample("total", dist.Normal(0.0, 1.0).mask(False))
        with ppl.plate("rows", 2):
            ppl.sample("z", dist.Bernoulli(0.5))
            ppl.factor("gain", total)

    TraceGraph_ELBO(num_particles=50_000, vectorize_particles=True).loss_and_grads(model, guide)
    assert_close(logits.grad, torch.full((2,), -0.5), atol=0.02, rtol=0)


def offset_cost(z):
    return 8.0 + 0 * z


def test_decaying_average_uses_only_earlier_costs():
    options = {"use_decaying_avg_baseline": True, "baseline_beta": 0.75}
    for step in range(4):
        z, slope = gradient(offset_cost, step, options)
        assert slope == pytest.approx(-(z - 0.5) * 8 * 0.75**step, abs=1e-5)


def test_decaying_average_survives_a_short_batch():
    def program(size):
        options = {"baseline": {"use_decaying_avg_baseline": True, "baseline_beta": 0.0}}
        with ppl.plate("rows", size):
            return ppl.sample("z", dist.Bernoulli(logits=logit), infer=options)

    def model(size):
        z = program(size)
        with ppl.plate("rows", size):
            ppl.factor("gain", offset_cost(z))

    logit = torch.tensor(0.0, requires_grad=True)
    direct = []
    for size in (4, 3):
        torch.manual_seed(0)
        direct.append(-(program(size) - 0.5).sum())
        torch.manual_seed(0)
        logit.grad = None
        TraceGraph_ELBO().loss_and_grads(model, program, size)
    assert_close(logit.grad, direct[-1])  # The prior's own gradient; the score term has gone.


def test_neural_baseline_is_subtracted_and_trained():
    network, features = torch.nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    error = 8.0 - network(features).item()
    z, slope = gradient(offset_cost, 0, {"nn_baseline": network, "nn_baseline_input": features})
    assert slope == pytest.approx(-(z - 0.5) * error)
    assert network.bias.grad.item() == pytest.approx(-2 * error)
    assert features.grad is None


def test_baseline_value_is_subtracted_and_trained():
    value = torch.tensor(5.0, requires_grad=True)
    z, slope = gradient(offset_cost, 0, {"baseline_value": value})
    assert (slope, value.grad.item()) == pytest.approx((-(z - 0.5) * 3, -6.0))


@pytest.mark.parametrize(
    "options",
    [
        {"use_decaying_avg": True},
        {"baseline_value": torch.zeros(3)},
        {"nn_baseline": torch.nn.Identity()},
        {"use_decaying_avg_baseline": True, "baseline_beta": 2.0},
    ],
)
def test_bad_baseline_is_refused_by_site(options):
    with pytest.raises(ValueError, match="'z'"):
        gradient(offset_cost, 0, options)
