"""The handlers, against Pyro as a black box where both should agree."""

import pickle
import queue
import warnings

import pyro
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import ppl
from ppl import distributions as dist
from ppl import poutine
from ppl.poutine.plate_messenger import block_plate

ONE = torch.tensor(1.0)


def model(lib=ppl):
    d = lib.distributions
    shift = lib.param("shift", torch.tensor(0.5), constraint=d.constraints.positive)
    a = lib.sample("a", d.Normal(shift, 1.0))
    b = lib.sample("b", d.Normal(a, 2.0))
    with lib.plate("rows", 4, subsample=torch.tensor([0, 2])), lib.plate("columns", 3):
        lib.sample("x", d.Normal(b, 1.0), obs=torch.ones(3, 2))
        lib.factor("f", a)
    for i in lib.plate("steps", 2):
        lib.sample(f"y_{i}", d.Normal(b, 1.0))
    return lib.deterministic("total", a + b + lib.param("shift"))


HANDLERS = {
    "plain": lambda p, d: model,
    "broadcast": lambda p, d: p.broadcast(model),
    "condition": lambda p, d: p.condition(model, {"a": ONE, "x": torch.zeros(3, 2)}),
    "do": lambda p, d: p.do(model, {"a": ONE}),
    "counterfactual": lambda p, d: p.condition(p.do(model, {"a": ONE}), {"a": -ONE}),
    "scale": lambda p, d: p.scale(p.scale(model, 2.0), torch.tensor(3.0)),
    "mask": lambda p, d: p.mask(p.mask(model, True), False),
    "seed": lambda p, d: p.seed(model, 7),
    "substitute": lambda p, d: p.substitute(model, {"shift": 3 * ONE}),
    "lift": lambda p, d: p.lift(model, d.LogNormal(0.0, 1.0)),
    "lift dict": lambda p, d: p.lift(model, {"shift": d.LogNormal(0.0, 1.0)}),
    "infer_config": lambda p, d: p.infer_config(model, lambda site: {"tag": site["type"]}),
    "equalize": lambda p, d: p.equalize(model, "y_.+"),
    "equalize kept": lambda p, d: p.equalize(model, ["a", "b"], keep_dist=True),
    "block": lambda p, d: p.block(model),
    "hide": lambda p, d: p.block(model, hide=["a"]),
    "expose": lambda p, d: p.block(model, expose=["a", "shift"]),
    "hide_types": lambda p, d: p.block(model, hide_types=["observe"]),
    "expose_types": lambda p, d: p.block(model, expose_types=["sample"]),
    "hide and expose": lambda p, d: p.block(model, hide=["a"], expose=["b"]),
    "expose and hide_types": lambda p, d: p.block(model, expose=["b"], hide_types=["param"]),
    "hide and expose_types": lambda p, d: p.block(model, hide=["a"], expose_types=["sample"]),
    "hide_all": lambda p, d: p.block(model, hide_all=False),
    "expose_fn": lambda p, d: p.block(model, expose_fn=lambda site: site["is_observed"]),
}


@pytest.mark.parametrize("handler", HANDLERS)
def test_trace_equals_pyros(handler):
    def run(lib):
        lib.clear_param_store()
        lib.set_rng_seed(1)
        program = HANDLERS[handler](lib.poutine, lib.distributions)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if lib is pyro else "error")
            trace = lib.poutine.trace(program, graph_type="dense").get_trace(lib)
        trace = lib.poutine.util.prune_subsample_sites(trace)
        trace.compute_log_prob()
        return trace

    ours, theirs = run(ppl), run(pyro)
    assert list(ours) == list(theirs)
    assert set(ours.edges) == set(theirs.edges)
    for name, expected in theirs.nodes.items():
        site = ours.nodes[name]
        for key in ("type", "is_observed", "scale", "mask"):
            assert site.get(key) == expected.get(key), (name, key)
        for key in {"value", "log_prob", "log_prob_sum"} & expected.keys():
            assert_close(site[key], expected[key])
        frames = [[tuple(f) for f in s.get("cond_indep_stack", ())] for s in (site, expected)]
        assert frames[0] == frames[1]


def test_a_handler_is_a_wrapper_a_decorator_and_a_context():
    def draw(*_):
        """Draws."""
        return ppl.sample("a", dist.Normal(0.0, 1.0))

    class Holder:
        method = poutine.condition(data={"a": ONE})(draw)

    wrapped = poutine.condition(draw, {"a": ONE})
    with poutine.condition(data={"a": ONE}):
        assert draw() == wrapped() == Holder().method() == 1
    assert (wrapped.__name__, wrapped.__doc__) == ("draw", "Draws.")
    assert poutine.unwrap(poutine.trace(wrapped)) is draw
    with pytest.raises(ValueError, match="by keyword"):
        poutine.scale(2.0)


def test_a_wrapped_function_can_be_pickled():
    wrapped = poutine.scale(poutine.condition(ppl.sample, {"a": ONE}), 2.0)
    assert pickle.loads(pickle.dumps(wrapped))("a", dist.Normal(0.0, 1.0)) == 1


def test_replay_takes_latents_and_parameters():
    first = poutine.trace(model).get_trace()
    second = poutine.trace(poutine.replay(model, first, {"shift": ONE})).get_trace()
    assert second.nodes["b"]["value"] is first.nodes["b"]["value"]
    assert second.nodes["a"]["fn"].loc == 1
    observed = poutine.trace(poutine.condition(model, {"a": ONE})).get_trace()
    with pytest.raises(RuntimeError, match="'a'"):
        poutine.replay(model, observed)()


def test_uncondition_draws_data_afresh():
    site = poutine.trace(poutine.uncondition(model)).get_trace().nodes["x"]
    assert not site["is_observed"]
    assert (site["value"] != site["infer"]["obs"]).all()


def test_do_applies_an_inner_scale_once():
    trace = poutine.trace(poutine.do(poutine.scale(model, 3.0), {"a": ONE})).get_trace()
    assert trace.nodes["a"]["scale"] == 3


def test_seed_leaves_the_outer_stream_alone():
    state = torch.get_rng_state()
    with poutine.trace():
        seeded = poutine.seed(poutine.block(model), 3)
        assert seeded() == seeded()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("handler", [poutine.substitute, poutine.lift])
def test_a_misspelt_parameter_is_reported(handler):
    with pytest.warns(UserWarning, match="shfit"):
        handler(model, {"shfit": dist.Normal(0.0, 1.0)})()


def test_lift_with_a_function_exposes_the_sites_inside_it():
    def prior(start, **options):
        return ppl.sample("inner", dist.Delta(start + 1))

    trace = poutine.trace(poutine.lift(model, prior)).get_trace()
    assert trace.nodes["inner"]["value"] == trace.nodes["a"]["fn"].loc == 1.5


@pytest.mark.parametrize("scale", [0, -1.0, torch.tensor([1.0, torch.nan])])
def test_scale_must_be_positive(scale):
    with pytest.raises(ValueError, match="scale > 0"):
        poutine.scale(scale=scale)


def test_queue_enumerates_every_path():
    def coins():
        heads = 0
        for i in ppl.plate("flips", 3):
            heads += int(ppl.sample(f"flip_{i}", dist.Bernoulli(0.3)))
        return heads

    pending, law = queue.Queue(), [0.0] * 4
    pending.put(poutine.Trace())
    program = poutine.trace(poutine.queue(coins, queue=pending))
    while not pending.empty():
        trace = program.get_trace()
        law[trace.nodes["_RETURN"]["value"]] += trace.log_prob_sum().exp().item()
    assert law == pytest.approx(stats.binom.pmf(range(4), 3, 0.3), rel=1e-5)
    with pytest.raises(ValueError, match="no trace left"):
        program()


def test_block_plate_steps_outside_one_plate():
    with ppl.plate("rows", 3), ppl.plate("columns", 2):
        with block_plate("rows"), ppl.plate("layers", 4):
            assert ppl.sample("a", dist.Normal(0.0, 1.0)).shape == (4, 2, 1)
        assert [frame.name for frame in poutine.runtime.get_plates()] == ["rows", "columns"]
        with pytest.raises(ValueError, match="matched 0"), block_plate("layers"):
            pass


def priced(x):
    slope = ppl.sample("slope", dist.Normal(0.0, 1.0))
    trend = ppl.deterministic("trend", slope * x)
    for day in range(2):
        ppl.sample(f"price_{day}", dist.Normal(trend, 1.0))


@pytest.mark.parametrize("handler", [poutine.condition, poutine.do])
@pytest.mark.parametrize("name", ["Slope", "slopes", "prices_0"])
def test_a_misspelt_site_is_reported(handler, name):
    with pytest.warns(UserWarning, match=f"no site named '{name}'. Did you mean") as caught:
        handler(priced, {name: ONE})(ONE)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("handler", [poutine.condition, poutine.do])
def test_data_for_other_programs_and_steps_pass(handler):
    data = {"slope": ONE, "slopes": ONE, "price_7": ONE, "noise": ONE}
    trace = poutine.trace(handler(priced, data)).get_trace(2 * ONE)
    assert trace.nodes["trend"]["value"] == 2


def test_a_stale_deterministic_value_is_reported():
    earlier = poutine.trace(priced).get_trace(ONE)
    poutine.condition(priced, earlier)(ONE)
    with pytest.warns(UserWarning, match="deterministic site 'trend'"):
        poutine.condition(priced, earlier)(5 * ONE)


def test_weights_may_be_padded_under_a_mask():
    weights, keep = torch.tensor([2.0, torch.nan, 0.0]), torch.tensor([True, False, False])

    def model():
        with ppl.plate("rows", 3), poutine.mask(mask=keep), poutine.scale(scale=weights):
            ppl.sample("y", dist.Normal(0.0, 1.0), obs=torch.ones(3))

    total = poutine.trace(model).get_trace().log_prob_sum()
    assert total == pytest.approx(2 * stats.norm.logpdf(1))


def test_replay_of_a_dict_points_to_condition():
    with pytest.raises(TypeError, match=r"poutine\.condition"):
        poutine.replay(priced, {"slope": ONE})
