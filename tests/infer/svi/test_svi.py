import gc
import math
import signal
import weakref

import pytest
import torch
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl import optim, poutine
from ppl.distributions import constraints
from ppl.infer import SVI, Trace_ELBO
from ppl.infer.autoguide import AutoDelta
from ppl.nn import PyroModule
from ppl.optim import rules

ONE = torch.tensor(1.0)


def no_guide(*args, **kwargs):
    pass


def level_model(reading=ONE):
    level = ppl.param("level", torch.tensor(0.0))
    ppl.sample("reading", dist.Normal(level, 1.0), obs=reading)


def sgd(model=level_model, guide=no_guide, loss=None, **options):
    return SVI(model, guide, optim.SGD(lr=0.1), loss or Trace_ELBO(), **options)


def level():
    return ppl.param("level").item()


def negative_log_joint(model, guide, *args):
    return -poutine.trace(model).get_trace(*args).log_prob_sum()


class DoubledGradient(Trace_ELBO):
    def loss_and_grads(self, model, guide, *args):
        loss = self.differentiable_loss(model, guide, *args)
        (2 * loss).backward()
        return loss.item()


@pytest.mark.parametrize("loss", [Trace_ELBO(), Trace_ELBO(num_particles=3), negative_log_joint])
def test_step_follows_the_gradient(loss):
    svi, reading, expected = sgd(loss=loss), torch.tensor(2.0), -stats.norm.logpdf(2.0)
    assert svi.evaluate_loss(reading) == pytest.approx(expected)
    assert svi.step(reading) == pytest.approx(expected)
    assert level() == pytest.approx(0.2)
    assert ppl.param("level").unconstrained().grad is None
    assert svi.step_count == 1


def test_conjugate_posterior():
    def model():
        mean = ppl.sample("mean", dist.Normal(0.0, 1.0))
        ppl.sample("reading", dist.Normal(mean, 1.0), obs=torch.tensor(3.0))

    def guide():
        scale = ppl.param("scale", ONE, constraint=constraints.positive)
        ppl.sample("mean", dist.Normal(ppl.param("loc", ONE), scale))

    elbo = Trace_ELBO(num_particles=200, vectorize_particles=True)
    svi = SVI(model, guide, optim.ClippedAdam(lr=0.1, lrd=0.98), elbo)
    for _ in range(200):
        svi.step()
    assert ppl.param("loc").item() == pytest.approx(1.5, abs=0.03)
    assert ppl.param("scale").item() == pytest.approx(0.5**0.5, abs=0.03)


def test_lbfgs_finds_a_correlated_mode_in_one_step():
    x = torch.tensor([10.0, 11.0, 12.0], dtype=torch.float64)
    prior = dist.Normal(x.new_zeros(()), 1e4)

    def model():
        line = ppl.sample("offset", prior) + ppl.sample("slope", prior) * x
        ppl.sample("y", dist.Normal(line, 1.0).to_event(1), obs=3 - 2 * x)

    guide = AutoDelta(model, init_loc_fn=ppl.infer.autoguide.init_to_mean)
    SVI(model, guide, optim.LBFGS(line_search_fn="strong_wolfe"), Trace_ELBO()).step()
    mode = {name: value.item() for name, value in guide.median().items()}
    assert mode == pytest.approx({"offset": 3.0, "slope": -2.0}, abs=1e-3)


def test_lbfgs_undoes_a_step_that_diverges():
    def loss(model, guide):
        return ppl.param("level", torch.tensor(0.5)).log()

    with pytest.raises(FloatingPointError, match="LBFGS"):
        SVI(no_guide, no_guide, optim.LBFGS(), loss).step()
    assert level() == 0.5


@pytest.mark.parametrize(
    "options", [{"loss": DoubledGradient()}, {"loss_and_grads": DoubledGradient().loss_and_grads}]
)
def test_users_own_backward_pass_is_used_without_stale_gradients(options):
    ppl.param("level", torch.tensor(0.0)).backward()
    assert sgd(**options).step() == pytest.approx(-stats.norm.logpdf(1.0))
    assert level() == pytest.approx(0.2)


def test_loss_and_grads_may_return_several_losses():
    assert sgd(loss_and_grads=lambda model, guide: (ONE, 2.0)).step() == (1.0, 2.0)


def test_optimizer_subclass_is_called():
    class Ascent(optim.SGD):
        def __call__(self, params):
            for param in params:
                param.grad.neg_()
            super().__call__(params)

    SVI(level_model, no_guide, ascent := Ascent(lr=0.1), Trace_ELBO()).step()
    assert level() == pytest.approx(-0.1)
    assert not ascent.recordable


def test_kl_schedule_sees_each_step():
    def model():
        ppl.sample("code", dist.Normal(0.0, 1.0))

    def guide():
        ppl.sample("code", dist.Delta(ONE))

    svi = sgd(model, guide, Trace_ELBO(kl_weight=lambda step: step))
    expected = [-step * stats.norm.logpdf(1.0) for step in range(3)]
    assert [svi.step() for _ in range(3)] == pytest.approx(expected)


def test_recorded_gradients_equal_eager_ones():
    def model():
        ppl.param("unused", ONE)
        level_model()

    _, params, grads, *_ = sgd(model)._stepper.gradients((), {}, recorded=True)
    assert [ppl.get_param_store().param_name(param) for param in params] == ["level"]
    assert grads == [-1.0]


def test_blocked_and_substituted_parameters_stay_fixed():
    ppl.param("level", torch.tensor(0.0))
    sgd(poutine.block(level_model, hide=["level"])).step()
    sgd(poutine.substitute(level_model, data={"level": ONE})).step()
    assert level() == 0
    sgd().step()
    assert level() == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": Trace_ELBO}, "instance"),
        ({"guide": None}, "guide"),
        ({"optim": torch.optim.Adam}, "ppl.optim"),
        ({"loss": lambda model, guide: torch.ones(2)}, "one number"),
        ({"loss": lambda model, guide: None}, "one number"),
    ],
)
def test_bad_arguments(changes, message):
    good = {"model": level_model, "guide": no_guide, "optim": optim.SGD(), "loss": Trace_ELBO()}
    with pytest.raises((TypeError, ValueError), match=message):
        SVI(**good | changes).step()


@pytest.mark.parametrize("elbo", [Trace_ELBO, DoubledGradient])
@pytest.mark.parametrize("name", ["Adam", "Adamax"])
def test_nan_gradient_is_traced_and_reaches_nothing(name, elbo):
    def model(factor):
        level_model()
        ppl.factor("penalty", -(ppl.param("gain", ONE) * factor).sqrt())
        ppl.factor("harmless", -ppl.param("gain"))

    svi = SVI(model, no_guide, getattr(optim, name)(lr=0.1), elbo())
    svi.step(1.0)
    before = ppl.get_param_store().get_state()["params"], svi.optim.get_state()["gain"]["state"]
    with pytest.warns(RuntimeWarning, match="parameter 'gain'\\..*site 'penalty'"):
        svi.step(0.0)
    after = ppl.get_param_store().get_state()["params"], svi.optim.get_state()["gain"]["state"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert svi.step_count == 2


def test_tracing_a_gradient_repeats_the_draws_and_keeps_the_random_stream():
    def model():
        gain = ppl.param("gain", ONE)
        for index, keep in enumerate(torch.randperm(20)):
            ppl.factor(f"term{index}", (gain * keep).sqrt())

    torch.manual_seed(1)
    culprit, following = torch.randperm(20).argmin().item(), torch.rand(())
    torch.manual_seed(1)
    with pytest.warns(RuntimeWarning, match=f"'term{culprit}'"):
        sgd(model).step()
    assert torch.rand(()) == following


@pytest.mark.parametrize("penalty", [-math.inf, math.inf, math.nan])
def test_non_finite_loss_is_traced_even_with_finite_gradients(penalty):
    def model():
        level_model()
        ppl.factor("penalty", torch.tensor(penalty))

    with ppl.validation_enabled(False), pytest.warns(RuntimeWarning, match="site 'penalty'"):
        assert not math.isfinite(sgd(model).step())
    assert level() == 0


def test_huge_finite_gradient_is_not_mistaken_for_infinity():
    sgd(loss=lambda model, guide: (ppl.param("wide", torch.zeros(4)) * 3e38).sum()).step()
    assert ppl.param("wide").tolist() == pytest.approx([-3e37] * 4)


@pytest.mark.parametrize("elbo", [Trace_ELBO, DoubledGradient])
@pytest.mark.parametrize("where", ["model", "backward"])
def test_interrupted_step_leaves_nothing_behind(where, elbo):
    def interrupt(_=None):
        raise KeyboardInterrupt

    def model(fail):
        early = ppl.param("early", ONE) * 1
        ppl.factor("penalty", early)
        level_model()
        if fail and where == "backward":
            early.register_hook(interrupt)
        elif fail:
            interrupt()

    svi = sgd(model, loss=elbo(num_particles=2))
    with pytest.raises(KeyboardInterrupt):
        svi.step(True)
    assert all(leaf.grad is None for _, leaf in ppl.get_param_store().named_parameters())
    assert not poutine.runtime.am_i_wrapped()
    assert (svi.step_count, level()) == (0, 0)
    svi.step(False)
    assert level() == pytest.approx(0.1 if elbo is Trace_ELBO else 0.2)


def test_ctrl_c_inside_the_update_ends_at_a_whole_step(monkeypatch):
    apply = rules.SGD.apply
    monkeypatch.setattr(
        rules.SGD, "apply", lambda *args: (signal.raise_signal(signal.SIGINT), apply(*args))
    )
    svi = sgd()
    with pytest.raises(KeyboardInterrupt):
        svi.step()
    assert (svi.step_count, level()) == (1, pytest.approx(0.1))


def network_model(net):
    return lambda: ppl.sample("reading", dist.Normal(net(torch.ones(1))[0], 1.0), obs=ONE)


@pytest.mark.parametrize("elbo", [Trace_ELBO, DoubledGradient])
def test_forgotten_module_is_reported_once(elbo):
    svi = sgd(network_model(torch.nn.Linear(1, 1)), loss=elbo())
    svi.step()
    with pytest.warns(UserWarning, match=r"Linear\.weight.*ppl\.module"):
        svi.step()
    svi.step()


def test_module_registered_outside_the_model_is_reported():
    net = ppl.module("net", torch.nn.Linear(1, 1))
    with pytest.warns(UserWarning, match=r"net\$\$\$weight.*outside the model"):
        sgd(network_model(net)).run(2, progress_bar=False)


@pytest.mark.parametrize("kind", [torch.nn.Linear, PyroModule[torch.nn.Linear]])
def test_module_frozen_by_block_is_not_reported(kind):
    net = kind(1, 1)
    start = net.weight.item()

    def model():
        if not isinstance(net, PyroModule):
            ppl.module("net", net)
        network_model(net)()

    sgd(poutine.block(model, hide_types=["param"])).step()
    assert net.weight.item() == start


def test_tensor_trained_by_a_torch_optimizer_gets_its_gradient():
    net = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(net.weight)
    own, svi = torch.optim.SGD(net.parameters(), lr=0.5), sgd(network_model(net))
    for _ in range(2):
        own.zero_grad()
        svi.step()
        own.step()
    assert net.weight.item() == pytest.approx(0.75)


def test_non_finite_gradient_is_kept_from_a_torch_optimizer():
    gain = torch.zeros((), requires_grad=True)
    own = torch.optim.SGD([gain], lr=0.5)
    with pytest.warns(RuntimeWarning, match="penalty"):
        sgd(lambda: ppl.factor("penalty", gain.log())).step()
    own.step()
    assert gain == 0


def test_svi_and_its_optimizer_keep_no_cleared_parameter():
    svi = SVI(level_model, no_guide, optim.Adam(), Trace_ELBO())
    svi.step()
    ref = weakref.ref(ppl.param("level").unconstrained())
    ppl.clear_param_store()
    gc.collect()
    assert ref() is None
