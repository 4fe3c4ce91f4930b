"""Guides follow the model's supports, minibatches and masks, and rerun it only for those."""

import math

import pytest
import torch
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.distributions.transforms import AffineTransform, ExpTransform
from ppl.infer import SVI, Trace_ELBO
from ppl.infer import autoguide as ag
from ppl.optim import SGD, Adam

GUIDES = [ag.AutoNormal, ag.AutoDelta, ag.AutoDiagonalNormal]


def bounded_model():
    ceiling = ppl.sample("ceiling", dist.LogNormal(0.0, 1.0))
    amount = ppl.sample("amount", dist.Uniform(0.0, ceiling))
    ppl.sample("gauge", dist.Normal(ceiling, 0.5), obs=torch.tensor(10.0))
    ppl.sample("meter", dist.Normal(amount, 0.5), obs=torch.tensor(8.0))


def in_parts(model, order=("ceiling", "amount"), **options):
    guide = ag.AutoGuideList(model)
    for name in order:
        guide.append(ag.AutoNormal(poutine.block(model, expose=[name]), **options))
    return guide


def step(model, guide, *args, lr=1e-3):
    return SVI(model, guide, SGD({"lr": lr}), Trace_ELBO()).step(*args)


@pytest.mark.parametrize("make", [*GUIDES, in_parts])
def test_fit_leaves_the_first_support(make):
    guide = make(bounded_model)
    elbo = Trace_ELBO(num_particles=16, vectorize_particles=True)
    svi = SVI(bounded_model, guide, Adam({"lr": 0.1, "betas": (0.8, 0.9)}), elbo)
    for _ in range(100):
        svi.step()
    assert guide.median()["amount"].item() == pytest.approx(8.0, abs=0.6)


@pytest.mark.parametrize(
    "bound",
    [
        lambda x: x.detach(),
        lambda x: x.item(),
        lambda x: torch.where(x > 2, 3.0, 1.0),
        lambda x: 3.0 if x > 2 else 1.0,
        lambda x: torch.tensor([1.0, 3.0])[(x > 2).long()],
        lambda x: torch.ones(2).index_put_((torch.tensor(0),), x)[0],
    ],
)
def test_dependence_is_found_without_gradients(bound):
    def model():
        ceiling = ppl.sample("ceiling", dist.LogNormal(0.0, 1.0))
        ppl.sample("amount", dist.Uniform(0.0, bound(ceiling)))

    guide = ag.AutoDelta(model, ag.init_to_feasible)
    assert guide()["amount"] == 0.5
    ppl.get_param_store()["AutoDelta.ceiling"] = torch.tensor(3.0)
    assert_close(guide.median()["amount"], torch.tensor(1.5))


def test_support_follows_a_parameter():
    def model():
        ppl.sample("amount", dist.Uniform(0.0, ppl.param("top", torch.tensor(2.0))))

    guide = ag.AutoNormal(model)
    guide()
    ppl.get_param_store()["top"] = torch.tensor(6.0)
    assert_close(guide.median()["amount"], torch.tensor(3.0))


def test_quantiles_include_the_spread_of_the_bound(monkeypatch):
    monkeypatch.setattr(ag.quantiles, "NUM_DRAWS", 400)
    guide = in_parts(bounded_model, init_scale=1.0)
    ceiling, share = torch.randn(2, 100_000)
    expected = (ceiling.exp() * share.sigmoid()).quantile(torch.tensor([0.2, 0.8]))
    assert_close(guide.quantiles([0.2, 0.8])["amount"], expected, rtol=0.2, atol=0)


def test_parts_start_inside_the_support_that_earlier_parts_give():
    start = ag.init_to_value(values={"ceiling": 100.0, "amount": 80.0})
    medians = in_parts(bounded_model, init_loc_fn=start).median()
    assert_close(medians["amount"], torch.tensor(80.0))


def test_unavailable_parent_is_refused():
    with pytest.raises(ValueError, match=r"'amount'.*hidden"):
        ag.AutoNormal(poutine.block(bounded_model, hide=["ceiling"]))()
    with pytest.raises(ValueError, match=r"'amount'.*'ceiling'"):
        in_parts(bounded_model, order=("amount", "ceiling"))()

    def model():
        wide = ppl.sample("wide", dist.Bernoulli(0.01), infer={"enumerate": "parallel"})
        ppl.sample("amount", dist.Uniform(0.0, 1 + wide))

    with pytest.raises(ValueError, match=r"'amount'.*'wide'"):
        ag.AutoNormal(model)()


@pytest.mark.parametrize("make", GUIDES)
def test_model_with_fixed_supports_runs_once(make):
    calls = []

    def model(x):
        calls.append(x)
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        spread = ppl.sample("spread", dist.Gamma(level.exp(), 1.0))
        ppl.sample("share", dist.Uniform(0.0, x.max()))
        ppl.sample("cut", dist.TruncatedNormal(level, spread, low=0.0, high=9.0))
        with ppl.plate("rows", 10, subsample_size=2):
            ppl.sample("y", dist.Normal(level, 1.0), obs=x)

    guide = make(model)
    guide(torch.ones(2))
    guide(None)
    guide.median()
    assert len(calls) == 1


def local_model(batch=None, size=None):
    with ppl.plate("rows", 6, subsample=batch, subsample_size=size) as rows:
        effect = ppl.sample("effect", dist.Normal(0.0, 1.0))
        ppl.sample("share", dist.Uniform(0.0, 2.0))
        ppl.sample("score", dist.Normal(effect, 1.0), obs=10.0 + rows)


@pytest.mark.parametrize("make", GUIDES[:2])
@pytest.mark.parametrize("batches", [[[4, 5, 1], [0]], [[5, 4, 3, 2, 1, 0], [2, 3]]])
def test_step_moves_only_the_explicit_rows(make, batches):
    guide = make(local_model, init_loc_fn=ag.init_to_mean)
    guide(torch.tensor(batches[0]))
    for batch in batches:
        before = guide.median()["effect"]
        step(local_model, guide, torch.tensor(batch))
        moved = (guide.median()["effect"] - before).nonzero().flatten()
        assert moved.tolist() == sorted(batch)


def test_explicit_permutation_pairs_rows():
    guide = ag.AutoDelta(local_model, ag.init_to_value(values={"effect": torch.arange(6.0)}))
    order = torch.tensor([5, 0, 3, 2, 1, 4])
    assert guide(order)["effect"].tolist() == order.tolist()


@pytest.mark.parametrize("make", GUIDES)
@pytest.mark.parametrize("how", ["model", "create_plates", "blocked", "list"])
def test_guide_and_model_share_random_rows(make, how):
    options = {"init_loc_fn": ag.init_to_value(values={"effect": 10 * torch.arange(6.0)})}
    size = None if how == "create_plates" else 2
    if how == "create_plates":
        options["create_plates"] = lambda size: ppl.plate("rows", 6, subsample_size=2)
    seen = (
        poutine.block(local_model, expose=["effect", "share"]) if how == "blocked" else local_model
    )
    guide = make(seen, **options)
    if how == "list":
        guide = ag.AutoGuideList(local_model)
        for name in ("share", "effect"):
            guide.append(make(poutine.block(local_model, expose=[name]), **options))
    for _ in range(3):
        q = poutine.trace(guide).get_trace(size=size)
        p = poutine.trace(poutine.replay(local_model, trace=q)).get_trace(size=size)
        assert (p.nodes["effect"]["value"] / 10).round().tolist() == p.nodes["rows"][
            "value"
        ].tolist()
        assert q.nodes["effect"]["scale"] == p.nodes["effect"]["scale"] == 3
    assert guide.median()["share"].shape == (6,)
    assert guide.plates["rows"].size == 6


@pytest.mark.parametrize("make", [ag.AutoNormal, ag.AutoDiagonalNormal])
def test_minibatch_loss_is_unbiased(make):
    guide = make(local_model, init_loc_fn=ag.init_to_feasible)
    elbo = Trace_ELBO(num_particles=4000, vectorize_particles=True)
    halves = [elbo.loss(local_model, guide, half) for half in torch.arange(6).chunk(2)]
    assert sum(halves) / 2 == pytest.approx(elbo.loss(local_model, guide), abs=0.4)


def test_bounds_for_each_row_follow_the_minibatch():
    tops = torch.arange(1.0, 7.0)

    def model():
        with ppl.plate("rows", 6, subsample_size=2) as rows:
            ppl.sample("amount", dist.Uniform(0.0, tops[rows]))

    guide = ag.AutoDelta(model, ag.init_to_mean)
    trace = poutine.trace(guide).get_trace()
    assert_close(trace.nodes["amount"]["value"], tops[trace.nodes["rows"]["value"]] / 2)
    assert_close(guide.median()["amount"], tops / 2)


def test_create_plates_subsamples_bounds_and_masks():
    tops, seen = torch.arange(1.0, 7.0), torch.arange(6) % 2 == 0

    def model(tops):
        with ppl.plate("rows", 6) as rows, poutine.mask(mask=seen[rows]):
            ppl.sample("amount", dist.Uniform(0.0, tops[rows]))

    guide = ag.AutoNormal(
        model, init_scale=1e-6, create_plates=lambda *_: ppl.plate("rows", 6, subsample_size=3)
    )
    guide(tops)
    nodes = poutine.trace(guide).get_trace().nodes  # The first call's arguments stand in.
    assert_close(nodes["amount"]["value"], tops[nodes["rows"]["value"]] / 2)
    assert_close(nodes["amount"]["mask"], seen[nodes["rows"]["value"]])


def test_sequential_plates():
    def model(size=None):
        for i in ppl.plate("steps", 3, subsample_size=size):
            ppl.sample(f"x{i}", dist.Normal(0.0, 1.0))

    with pytest.raises(NotImplementedError, match="'steps'"):
        ag.AutoNormal(model)(2)
    assert list(ag.AutoNormal(model)()) == ["x0", "x1", "x2"]


@pytest.mark.parametrize("size", [None, 2])
def test_masked_entries_get_no_gradient(size):
    data = torch.tensor([1.0, math.nan, 2.0])

    def model():
        with ppl.plate("rows", 3, subsample_size=size) as rows:
            ppl.sample("y", dist.Normal(0.0, 1.0), obs=data[rows], obs_mask=~data[rows].isnan())

    guide = ag.AutoNormal(model)
    for _ in range(6):
        step(model, guide)
    moved = (ppl.param("AutoNormal.scales.y_unobserved") - 0.1).abs() > 1e-6
    assert moved.tolist() == [False, True, False]


def test_masked_entries_cost_a_joint_guide_nothing_at_the_optimum():
    def model():
        with ppl.plate("rows", 2), poutine.mask(mask=torch.tensor([True, False])):
            ppl.sample("x", dist.LogNormal(0.0, 1.0))

    guide = ag.AutoDiagonalNormal(model, ag.init_to_feasible, init_scale=1.0)
    assert Trace_ELBO().loss(model, guide) == pytest.approx(0.0, abs=1e-5)


@pytest.mark.parametrize("make", GUIDES)
@pytest.mark.parametrize(
    "prior, low, high",
    [
        (lambda edge: (dist.Exponential(1.0), [AffineTransform(edge, 2.0)]), 0, math.inf),
        (lambda edge: (dist.HalfNormal(1.0), [AffineTransform(edge, -1.0)]), -math.inf, 0),
        (lambda edge: (dist.Beta(2.0, 2.0), [AffineTransform(edge, 0.1)]), 0, 0.1),
        (
            lambda edge: (dist.Uniform(1.0, 2.0), [ExpTransform(), AffineTransform(edge, 1)]),
            2.7,
            7.4,
        ),
        (lambda edge: (dist.Normal(0.0, 1.0), [ExpTransform(), AffineTransform(edge, 1)]), 0, 99),
    ],
)
def test_bounds_of_a_shifted_distribution_are_followed(make, prior, low, high):
    def model():
        edge = ppl.sample("edge", dist.Normal(5.0, 0.3))
        ppl.sample("amount", dist.TransformedDistribution(*prior(edge)))

    guide = make(model)
    SVI(model, guide, Adam(lr=0.05), Trace_ELBO()).run(300, compile=True, progress_bar=False)
    median = guide.median()
    assert median["edge"].item() == pytest.approx(5.0, abs=0.3)
    assert low <= median["amount"] - median["edge"] <= high


@pytest.mark.parametrize("hide, finding", [([], "enumerated site 'kind'"), (["kind"], "hidden")])
@pytest.mark.parametrize("bound", [lambda k: 1.0 + k, lambda k: torch.tensor([1.0, 2.0])[k]])
def test_support_that_depends_on_an_enumerated_site_is_refused(bound, hide, finding):
    def model():
        kind = ppl.sample("kind", dist.Categorical(torch.ones(2)), infer={"enumerate": "parallel"})
        ppl.sample("amount", dist.Uniform(0.0, bound(kind)))

    with pytest.raises(ValueError, match=f"'amount' depends on .*{finding}"):
        ag.AutoNormal(poutine.block(model, hide=hide) if hide else model)()


@pytest.mark.parametrize(
    "prior",
    [
        dist.GeneralizedPareto(1.0, 1.0, torch.tensor([0.2, -0.5])),
        dist.TruncatedNormal(
            0.0, 1.0, torch.tensor([0, 1, -math.inf, -math.inf]), torch.tensor([2, math.inf] * 2)
        ),
    ],
)
def test_interval_with_some_infinite_bounds(prior):
    onto, free = dist.biject_to(prior.support), torch.linspace(-12, 12, 2401)[:, None]
    density = (prior.log_prob(onto(free)) + onto.log_abs_det_jacobian(free, onto(free))).exp()
    assert_close(density.sum(0) / 100, torch.ones(prior.batch_shape), atol=1e-3, rtol=0)
    draw = prior.sample()
    assert_close(onto(onto.inv(draw)), draw)
    assert prior.support.check(ag.AutoNormal(lambda: ppl.sample("x", prior))()["x"]).all()
