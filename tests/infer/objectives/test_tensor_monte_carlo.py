import itertools
import math

import pytest
import torch
from torch.distributions import MultivariateNormal, Normal

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import SVI, TraceEnum_ELBO, TraceTMC_ELBO, config_enumerate


def chain(data):
    state, drift = 0.0, ppl.param("drift", torch.tensor(0.2))
    for t in ppl.markov(range(len(data))):
        state = ppl.sample(f"state_{t}", dist.Normal(state + drift, 1.0))
        ppl.sample(f"y_{t}", dist.Normal(state, 1.0), obs=data[t])


def chain_evidence(data, drift):
    steps = torch.arange(1.0, len(data) + 1)
    covariance = torch.minimum(steps, steps[:, None]) + torch.eye(len(data))
    return MultivariateNormal(drift * steps, covariance).log_prob(data)


def following(data):
    state = 0.0
    for t in ppl.markov(range(len(data))):
        state = ppl.sample(f"state_{t}", dist.Normal((state + data[t]) / 2, 1.2))


def test_is_the_mean_weight_of_all_combinations():
    data, count = torch.tensor([0.5, 2.0, 1.0]), 3
    guide = config_enumerate(following, num_samples=count)
    with (
        poutine.trace() as tracer,
        poutine.block(hide_fn=lambda site: site["name"] in tracer.trace),
    ):
        loss = TraceTMC_ELBO(max_plate_nesting=0).loss(chain, guide, data)
    draws = torch.stack([tracer.trace.nodes[f"state_{t}"]["value"].flatten() for t in range(3)])
    parents = torch.cat([torch.zeros(1, count), draws[:-1]])
    log_q = Normal((parents + data[:, None])[:, None] / 2, 1.2).log_prob(draws[..., None])
    log_q = log_q.logsumexp(-1) - math.log(count)
    log_weights = []
    for picks in itertools.product(range(count), repeat=3):
        path = draws[range(3), picks]
        log_p = Normal(0.2, 1).log_prob(path.diff(prepend=torch.zeros(1)))
        log_weights.append((log_p + Normal(path, 1).log_prob(data) - log_q[range(3), picks]).sum())
    assert -loss == pytest.approx(torch.stack(log_weights).logsumexp(0) - 3 * math.log(count))


@pytest.mark.parametrize("tmc", ["diagonal", "mixture"])
@pytest.mark.parametrize("guided", [True, False])
def test_a_long_chain_has_its_evidence_and_gradient(tmc, guided):
    data, options = torch.randn(12).cumsum(0) / 2, {"num_samples": 200, "tmc": tmc}
    model = chain if guided else config_enumerate(chain, **options)
    guide = config_enumerate(following, **options) if guided else lambda data: None
    loss = TraceTMC_ELBO(5, 0, vectorize_particles=True).loss_and_grads(model, guide, data)
    drift = torch.tensor(0.2, requires_grad=True)
    (evidence := chain_evidence(data, drift)).backward()
    assert -loss == pytest.approx(evidence.item(), abs=0.5)
    assert -ppl.param("drift").grad.item() == pytest.approx(
        drift.grad.item(), abs=0.2 if guided else 0.7
    )


@pytest.mark.parametrize("tmc", ["diagonal", "mixture"])
def test_the_evidence_is_estimated_without_bias_from_few_draws(tmc):
    data, runs = torch.tensor([0.5, 2.0, 1.0]), 40_000
    guide = config_enumerate(following, num_samples=2, tmc=tmc)
    scale = torch.ones(runs, requires_grad=True)  # Its gradient is each run's own log estimate.

    def repeated(fn):
        return poutine.scale(ppl.plate("runs", runs, dim=-1)(fn), scale)

    loss = TraceTMC_ELBO(max_plate_nesting=1).differentiable_loss
    (estimates,) = torch.autograd.grad(-loss(repeated(chain), repeated(guide), data), scale)
    assert (estimates - chain_evidence(data, 0.2)).exp().mean().item() == pytest.approx(1, 0.02)


@pytest.mark.parametrize("strategy", ["parallel", "sequential"])
@pytest.mark.parametrize("guided", [True, False])
def test_enumeration_is_exact_with_masks_and_minibatches(strategy, guided):
    rows, seen = torch.tensor([0, 2, 3]), torch.tensor([True, False, True])

    def model(probs=(0.2, 0.5, 0.3), observe=True):
        with ppl.plate("rows", 6, subsample=rows), poutine.mask(mask=seen):
            kind = ppl.sample("kind", dist.Categorical(torch.tensor(probs)))
            if observe:
                locs = ppl.param("locs", torch.tensor([-1.0, 0.0, 2.0]))
                ppl.sample("y", dist.Normal(locs[kind], 1.0), obs=torch.tensor([0.3, 9.0, 1.5]))

    marked = config_enumerate(model, strategy)
    pair = (model, lambda: marked((0.1, 0.1, 0.8), False)) if guided else (marked, lambda: None)
    locs = torch.tensor([-1.0, 0.0, 2.0])
    densities = Normal(locs, 1).log_prob(torch.tensor([[0.3], [1.5]])).exp()
    expected = -2 * (densities @ torch.tensor([0.2, 0.5, 0.3])).log().sum()
    assert TraceTMC_ELBO().loss(*pair) == pytest.approx(expected.item(), rel=1e-5)


def test_a_single_discrete_draw_has_the_gradient_of_the_elbo():
    def model():
        face = ppl.sample("face", dist.Bernoulli(0.5))
        ppl.sample("y", dist.Normal(face, 1.0), obs=torch.tensor(2.0))

    def guide():
        ppl.sample("face", dist.Bernoulli(logits=ppl.param("logit", torch.tensor(-0.5))))

    sampled = TraceTMC_ELBO(40_000, 0, vectorize_particles=True).differentiable_loss(model, guide)
    exact = TraceEnum_ELBO().differentiable_loss(model, config_enumerate(guide))
    grads = [torch.autograd.grad(x, ppl.param("logit"))[0].item() for x in (sampled, exact)]
    assert grads[0] == pytest.approx(grads[1], abs=0.03)
    with pytest.warns(UserWarning, match="does not train .* site 'face'"):
        TraceTMC_ELBO().differentiable_loss(model, config_enumerate(guide, num_samples=3))


def test_a_site_with_two_parents_and_an_event():
    def model():
        a = ppl.sample("a", dist.Normal(0.0, 1.0), infer={"num_samples": 30})
        b = ppl.sample("b", dist.Normal(0.0, 1.0), infer={"num_samples": 40})
        with ppl.plate("rows", 1):
            c = ppl.sample(
                "c", dist.Normal((a + b)[..., None].expand(*(a + b).shape, 2), 1.0).to_event(1)
            )
            ppl.sample("y", dist.Normal(c, 1.0).to_event(1), obs=torch.tensor([[1.0, 2.0]]))

    loss = TraceTMC_ELBO(20).loss(config_enumerate(model, num_samples=50), lambda: None)
    exact = MultivariateNormal(torch.zeros(2), 2 + 2 * torch.eye(2)).log_prob(
        torch.tensor([1.0, 2.0])
    )
    assert -loss == pytest.approx(exact.item(), abs=0.15)


def test_compiles():
    data = torch.tensor([1.0, 2.0, 3.0])
    guide = config_enumerate(following, num_samples=20)
    svi = SVI(chain, guide, ppl.optim.ClippedAdam(lr=0.05, lrd=0.995), TraceTMC_ELBO())
    assert svi.run(1000, data, compile=True, progress_bar=False).compiled
    assert ppl.param("drift").item() == pytest.approx(1.0, abs=0.05)
