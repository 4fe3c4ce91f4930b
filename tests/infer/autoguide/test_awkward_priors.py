"""Autoguides under priors that are vague, circular or have a point mass, and early loading."""

import copy
import math

import pytest
import torch
from scipy import special
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import SVI, Trace_ELBO, autoguide


def with_prior(fn):
    return lambda: ppl.sample("x", fn)


def loss_of(model, guide):
    return Trace_ELBO(20_000, max_plate_nesting=0, vectorize_particles=True).loss(model, guide)


@pytest.mark.parametrize(
    "fn",
    [
        dist.Gamma(1e-3, 1e-3),
        dist.InverseGamma(1e-2, 1e-2),
        dist.LogNormal(0.0, 300.0),
        dist.Normal(0.0, 1e6),
        dist.Beta(1e-3, 1e-3),
    ],
    ids=str,
)
def test_vague_priors_start_near_the_origin(fn):
    start = autoguide.AutoDelta(with_prior(fn.expand([3]).to_event(1))).median()["x"]
    assert dist.biject_to(fn.support).inv(start).abs().max() <= 10


@pytest.mark.parametrize("fn", [dist.LogNormal(-30.0, 0.1), dist.Normal(1e4, 100.0)], ids=str)
def test_informative_priors_start_at_their_median_however_far(fn):
    assert 0.1 < fn.cdf(autoguide.AutoDelta(with_prior(fn)).median()["x"]) < 0.9


def test_the_shares_of_an_angle_add_up_to_one():
    turns = torch.tensor([[-3.0], [0.0], [2.0]]).double() + 2 * math.pi * torch.arange(-40.0, 41)
    wrap = dist.biject_to(dist.constraints.circular)
    assert_close(wrap(turns), turns[:, 40:41].expand_as(turns), atol=1e-4, rtol=0)
    shares = [wrap.log_abs_det_jacobian(turns, None)]
    shares += [
        dist.circular.log_share_of_turn(turns, turns[0, 38], torch.tensor(scale).double())
        for scale in (0.5, 1.99, 2.01, 20.0)
    ]
    for share in shares:
        assert share.exp().sum(-1).tolist() == pytest.approx([1, 1, 1], abs=1e-3)


@pytest.mark.parametrize("kind", [autoguide.AutoNormal, autoguide.AutoMultivariateNormal])
@pytest.mark.parametrize("concentration", [0.5, 30.0])
def test_an_angle_is_fitted_across_the_seam(kind, concentration):
    model = with_prior(dist.VonMises(3.1, concentration))
    guide = kind(model)
    elbo = Trace_ELBO(32, max_plate_nesting=0, vectorize_particles=True)
    SVI(model, guide, ppl.optim.Adam({"lr": 0.03}), elbo).run(1500, progress_bar=False)
    assert -0.01 < loss_of(model, guide) < 0.05
    with ppl.plate("draws", 4000):
        draws = guide()["x"].detach()
    assert draws.abs().max() <= math.pi
    expected = special.i1e(concentration) / special.i0e(concentration)
    assert (draws - 3.1).cos().mean().item() == pytest.approx(expected, abs=0.08)


def test_a_prior_with_a_point_mass_is_refused():
    spike = dist.ZeroInflatedDistribution(dist.Normal(0.0, 1.0), gate=0.5).expand([2]).to_event(1)
    assert dist.has_point_mass(spike)
    assert not dist.has_point_mass(dist.ZeroInflatedPoisson(1.0, gate=0.5))
    with pytest.raises(ValueError, match=r"'x'.*point mass"):
        autoguide.AutoNormal(with_prior(spike))()


def two_sites():
    ppl.sample("level", dist.Normal(3.0, 1.0))
    ppl.sample("noise", dist.LogNormal(1.0, 1.0))


def in_parts(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoDelta(poutine.block(model, hide=["level"])))
    return guide.append(autoguide.AutoNormal(poutine.block(model, hide=["noise"])))


@pytest.mark.parametrize(
    "kind",
    [
        autoguide.AutoNormal,
        autoguide.AutoLowRankMultivariateNormal,
        autoguide.AutoIAFNormal,
        in_parts,
    ],
)
def test_a_state_dict_loads_before_the_first_call(kind):
    guide = kind(two_sites)
    svi = SVI(two_sites, guide, ppl.optim.Adam({"lr": 0.1}), Trace_ELBO())
    svi.step()
    state = copy.deepcopy(guide.state_dict())
    svi.step()  # The store is left with other values.
    del svi, guide
    if kind is autoguide.AutoIAFNormal:  # Its plain torch layers would warn of the reused names.
        ppl.clear_param_store()
    holder = torch.nn.ModuleDict({"guide": kind(two_sites)})
    holder.load_state_dict({f"guide.{key}": value for key, value in state.items()})
    assert_close(holder.guide.state_dict(), state)
    holder.guide()
    assert_close(holder.guide.state_dict(), state)


def test_a_state_dict_of_another_model_is_refused_at_the_first_call():
    guide = autoguide.AutoDelta(two_sites)
    guide.load_state_dict({"level_unconstrained": torch.tensor(1.0), "other": torch.tensor(1.0)})
    with pytest.raises(ValueError, match=r"lacks \['noise_unconstrained'\].*\['other'\]"):
        guide()
