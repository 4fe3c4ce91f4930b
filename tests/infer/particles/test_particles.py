import math

import pyro
import pytest
import scipy.stats
import torch
from ppl.infer.resampler import Resampler

import ppl
import ppl.distributions as dist
from ppl.infer import CSIS, SVGD, RBFSteinKernel, WeighedPredictive
from ppl.ops.stats import weighed_quantile


@pytest.mark.parametrize("mode", ["univariate", "multivariate"])
@pytest.mark.parametrize("kernel", ["RBFSteinKernel", "IMQSteinKernel"])
def test_svgd_takes_the_step_that_pyro_takes(kernel, mode):
    start, results = torch.randn(6), []
    for lib in (ppl, pyro):

        def model(lib=lib):
            spread = lib.sample("spread", lib.distributions.LogNormal(0.0, 1.0))
            with lib.plate("rows", 3):
                lib.sample("y", lib.distributions.Normal(0.0, spread), obs=torch.arange(3.0))

        lib.clear_param_store()
        lib.param("svgd_particles", start.clone())
        stein = getattr(lib.infer, kernel)(bandwidth_factor=2.0)
        svgd = lib.infer.SVGD(model, stein, lib.optim.SGD({"lr": 0.1}), 6, 1, mode)
        results.append((svgd.step(), svgd.get_named_particles()))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-4)
    torch.testing.assert_close(results[0][1], results[1][1])


def test_svgd_in_several_dimensions_follows_the_paper():
    def model():
        a = ppl.sample("a", dist.Normal(0.0, 1.0))
        ppl.sample("b", dist.Normal(a[..., None], torch.ones(2)).to_event(1))

    points = torch.randn(5, 3)
    ppl.param("svgd_particles", torch.cat([points[:, 0], points[:, 1:].flatten()]))
    svgd = SVGD(model, RBFSteinKernel(), ppl.optim.SGD(lr=1.0), 5, 0, "multivariate")
    svgd.step()
    width = torch.stack([torch.pdist(x[:, None]).square().median() for x in points.T]) / math.log(6)

    def drift(x, y):
        def weighted(x):  # The kernel times the density, whose gradient holds both terms.
            density = -(x[0] ** 2 + (x[1:] - x[0]).square().sum()) / 2
            return (density - density.detach() - ((x - y) ** 2 / width).sum()).exp()

        return torch.func.grad(weighted)(x)

    expected = points + torch.stack([sum(drift(x, y) for x in points) / 5 for y in points])
    found = svgd.get_named_particles()
    torch.testing.assert_close(torch.cat([found["a"][:, None], found["b"]], 1), expected)


def test_svgd_keeps_the_entries_of_a_particle_together():
    def model():
        with ppl.plate("rows", 2):
            ppl.sample("level", dist.Normal(torch.tensor([-5.0, 5.0]), torch.tensor([0.5, 2.0])))

    svgd = SVGD(model, RBFSteinKernel(), ppl.optim.Adam(lr=0.05), 40, 1)
    svgd.run(1000, progress_bar=False)
    particles = svgd.get_named_particles()["level"]
    assert particles.mean(0).tolist() == pytest.approx([-5, 5], abs=0.05)
    assert particles.std(0).tolist() == pytest.approx([0.5, 2], rel=0.1)


def test_svgd_spreads_like_the_posterior_in_native_code():
    def model():
        bias = ppl.sample("bias", dist.Beta(2.0, 2.0))
        ppl.sample("heads", dist.Binomial(10, bias), obs=torch.tensor(8.0))

    svgd = SVGD(model, RBFSteinKernel(), ppl.optim.Adam(lr=0.02), 40, 0)
    first = svgd.step()
    assert svgd.run(500, compile=True, progress_bar=False).compiled
    particles, exact = svgd.get_named_particles()["bias"], scipy.stats.beta(10, 4)
    assert particles.mean().item() == pytest.approx(exact.mean(), abs=0.01)
    assert particles.std().item() == pytest.approx(exact.std(), abs=0.015)
    assert svgd.step()["bias"] < first["bias"] / 100


def test_svgd_notices_a_sum_over_particles():
    def model():
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        ppl.sample("y", dist.Normal(level.sum(), 1.0), obs=torch.tensor(1.0))

    with pytest.warns(UserWarning, match="Site 'y' depends on a sum"):
        SVGD(model, RBFSteinKernel(), ppl.optim.Adam(lr=0.1), 5, 0).step()


def test_csis_learns_the_posterior_for_any_data():
    def model(observations={"y": 0.0}):  # noqa: B006
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        ppl.sample("y", dist.Normal(level, 1.0), obs=observations["y"])

    def guide(observations):
        slope = ppl.param("slope", torch.tensor(0.0))
        scale = ppl.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
        ppl.sample("level", dist.Normal(slope * observations["y"], scale))

    csis = CSIS(model, guide, ppl.optim.ClippedAdam(lr=0.05, lrd=0.998), 200, 4, 100)
    before = csis.validation_loss()
    assert before == csis.validation_loss() and csis.step() > 0
    assert csis.svi.run(3000, compile=True, progress_bar=False).compiled
    assert csis.validation_loss() < before
    assert ppl.param("slope").item() == pytest.approx(0.5, abs=0.03)
    assert ppl.param("scale").item() == pytest.approx(0.5**0.5, abs=0.03)
    posterior = csis.run(observations={"y": torch.tensor(3.0)})
    evidence = scipy.stats.norm.logpdf(3, scale=2**0.5)
    assert posterior.get_log_normalizer().item() == pytest.approx(evidence, abs=0.03)
    csis.loss_and_grads(True, None)
    assert ppl.param("slope").grad != 0


def prior(loc, scale):
    return lambda: ppl.sample("level", dist.Normal(loc, scale))


def test_resampler_follows_a_new_prior_without_simulating_again():
    runs = []

    def simulator():
        runs.append(level := prior(0.0, 1.0)())
        ppl.deterministic("twice", 2 * level)
        with ppl.plate("rows", 3):
            ppl.sample("y", dist.Normal(level, 0.01))

    resampler = Resampler(prior(0.0, 3.0), simulator, num_guide_samples=4000)
    count, draws = len(runs), resampler.sample(prior(1.0, 0.5), 1500)
    assert len(runs) == count and draws["y"].shape == (1500, 3)
    assert draws["y"].mean().item() == pytest.approx(1.0, abs=0.06)
    assert draws["y"].std().item() == pytest.approx(0.5, abs=0.05)
    torch.testing.assert_close(draws["twice"], 2 * draws["level"])
    for stable in (True, False):
        again = resampler.sample(prior(1.01, 0.5), 1500, stable)["level"]
        assert ((again == draws["level"]).float().mean() > 0.9) == stable
    with pytest.raises(ValueError, match=r"one lacks \['y'\]"):
        resampler.sample(simulator, 5)


@pytest.mark.parametrize("parallel", [True, False])
def test_weighed_predictions_correct_the_guide(parallel):
    def model():
        return ppl.sample("y", dist.Normal(prior(0.0, 1.0)(), 1.0))

    options = {"num_samples": 1500, "return_sites": ["level", "y"], "parallel": parallel}
    predictive = WeighedPredictive(model, guide=prior(0.5, 1.0), **options)
    result = predictive(model_guide=ppl.condition(model, {"y": torch.tensor(2.0)}))
    level, norm = result.samples["level"], scipy.stats.norm
    assert result.guide_log_prob.numpy() == pytest.approx(norm.logpdf(level, 0.5), abs=1e-4)
    joint = norm.logpdf(level) + norm.logpdf(2, level)
    assert result.model_log_prob.numpy() == pytest.approx(joint, abs=1e-4)
    median = weighed_quantile(result.samples["y"], [0.5], result.log_weights)
    assert median.item() == pytest.approx(1.0, abs=0.15) and 500 < result.get_ESS() < 1500
    assert ppl.infer.predictive.WeighedPredictive is WeighedPredictive
