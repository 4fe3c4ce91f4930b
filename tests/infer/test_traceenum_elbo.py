"""Enumeration along chains, trees and branches: its results, its cost and its refusals."""

import itertools
import math
from collections import Counter

import pytest
import torch
from scipy import stats
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import TraceEnum_ELBO, config_enumerate, infer_discrete
from ppl.ops.indexing import Vindex

PARALLEL, SEQUENTIAL = {"enumerate": "parallel"}, {"enumerate": "sequential"}
MOVES = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4]], dtype=torch.float64)
ONE = torch.tensor(1.0)


def no_guide(*args):
    pass


def loss_of(model, guide=no_guide, *args):
    return TraceEnum_ELBO().loss(model, guide, *args)


def coin(name, probs=0.5, how=PARALLEL):
    return ppl.sample(name, dist.Bernoulli(probs), infer=how)


@config_enumerate
def hmm(data, lengths=None):
    state, rows = 0, ppl.plate("rows", data.shape[1])
    for t in ppl.markov(range(len(data))):
        with rows, poutine.mask(mask=True if lengths is None else t < lengths):
            state = ppl.sample(f"s{t}", dist.Categorical(MOVES[state]))
            ppl.sample(f"x{t}", dist.Normal(state.double(), 1.0), obs=data[t])


def chain_guide(moves):
    @config_enumerate
    def guide(data):
        state, rows = 0, ppl.plate("rows", data.shape[1])
        for t in ppl.markov(range(len(data))):
            with rows:
                state = ppl.sample(f"s{t}", dist.Categorical(moves[state]))

    return guide


def emissions(x):
    return torch.tensor(stats.norm.pdf(x.item(), [0, 1, 2]))


def forward_algorithm(series):
    belief, evidence = torch.eye(3, dtype=torch.float64)[0], 0.0
    for x in series:
        belief = belief @ MOVES * emissions(x)
        evidence, belief = evidence + belief.sum().log().item(), belief / belief.sum()
    return evidence


def test_padded_hmm_equals_the_forward_algorithm():
    data, lengths = torch.randn(80, 2, dtype=torch.float64), torch.tensor([80, 30])
    data[30:, 1] = math.nan
    expected = forward_algorithm(data[:, 0]) + forward_algorithm(data[:30, 1])
    assert loss_of(hmm, no_guide, data, lengths) == pytest.approx(-expected)


def test_chain_enumerated_in_the_guide():
    data, moves = torch.randn(70, 1, dtype=torch.float64), MOVES.flip(0)
    belief, expected = torch.eye(3, dtype=torch.float64)[0], 0.0
    for x in data:
        expected += belief @ (moves * (moves.log() - MOVES.log() - emissions(x).log())).sum(1)
        belief = belief @ moves
    assert loss_of(hmm, chain_guide(moves), data) == pytest.approx(expected.item())


class Work(TorchFunctionMode):
    """Counts torch calls, and the entries of their results."""

    def __init__(self):
        super().__init__()
        self.done = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.done.update(calls=1, entries=result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("guide", [no_guide, chain_guide(MOVES)])
def test_work_is_linear_in_chain_length_and_plate_size(guide):
    def work(length, rows):
        with Work() as mode, ppl.validation_enabled(False):
            TraceEnum_ELBO(max_plate_nesting=1).loss(hmm, guide, torch.zeros(length, rows))
        return mode.done

    base, longer, wider = work(20, 4), work(100, 4), work(20, 40)
    assert all(longer[kind] < 5.4 * base[kind] for kind in base)
    assert wider["calls"] == base["calls"] and wider["entries"] < 10 * base["entries"]


def unrolled_and_markov(program):
    return [loss_of(lambda markov=markov: program(markov)) for markov in (no_markov, ppl.markov)]


def no_markov(fn, **options):
    return fn


def noisy(name, *parents):
    z = coin(name, torch.sigmoid(sum(parents, 0.2 * ONE) - 1))
    ppl.sample(f"{name}_seen", dist.Normal(z, 1.0), obs=ONE * len(name) / 3)
    return z


def second_order(markov):
    states = [noisy("regime")] * 2
    for t in markov(range(7), history=2):
        states.append(noisy(f"s{t}", states[0], states[-1], -states[-2]))


def tree(markov):
    @markov
    def grow(name, parent):
        z = noisy(name, parent)
        for side in "lr" if len(name) < 3 else "":
            grow(name + side, z)
        ppl.factor(f"{name}_after", z * parent)

    grow("n", ONE)


def grid(markov):
    cells, columns = {}, markov(range(3), keep=True)
    for i in markov(range(3)):
        for j in columns:
            above, left = cells.get((i - 1, j), 0), cells.get((i, j - 1), 0)
            cells[i, j] = noisy(f"c{i}{j}", above, -2 * left)


def nested(markov):
    outer = ONE
    for i in markov(range(3)):
        inner = outer = noisy(f"o{i}", outer)
        for j in markov(range(3)):
            inner = noisy(f"i{i}{j}", inner, -outer)


@pytest.mark.parametrize("program", [second_order, tree, grid, nested])
def test_reusing_dims_changes_nothing(program):
    unrolled, reused = unrolled_and_markov(program)
    assert reused == pytest.approx(unrolled)


@pytest.mark.parametrize("how", [PARALLEL, SEQUENTIAL])
@pytest.mark.parametrize("expand", [False, True])
def test_guide_draw_that_depends_on_an_enumerated_site_in_another_order(how, expand):
    def model():
        with ppl.plate("rows", 2):
            k = coin("k", 0.6)
            u = ppl.sample("u", dist.Normal(k, 1.0))
            ppl.sample("z", dist.OneHotCategorical(logits=torch.stack([u, 0 * u, -u], -1)))

    def guide():
        with ppl.plate("rows", 2):
            z = ppl.sample("z", dist.OneHotCategorical(MOVES[0]), infer={**how, "expand": expand})
            ppl.sample("u", dist.Delta(z @ torch.tensor([0.5, 1.0, 2.0], dtype=z.dtype)))

    expected = 0.0
    for index, (q, u) in enumerate(zip(MOVES[0].tolist(), [0.5, 1.0, 2.0], strict=True)):
        prior = stats.norm.pdf(u, [0, 1]) @ [0.4, 0.6]
        choice = torch.tensor([u, 0, -u]).softmax(0)[index].item()
        expected -= 2 * q * math.log(prior * choice / q)
    assert loss_of(model, guide) == pytest.approx(expected)


def count_tails(probs, limit=30):
    return next((t for t in range(limit) if coin(f"stop{t}", probs, SEQUENTIAL)), limit)


def counting_model():
    tails = count_tails(0.5)
    ppl.sample("reading", dist.Normal(float(tails), 1.0), obs=2.2 * ONE)
    return tails


def test_sequential_sites_may_steer_control_flow():
    counts = torch.arange(31).numpy()
    prior, guide = (stats.geom.pmf(counts + 1, p) for p in (0.5, 0.6))
    joint = prior * stats.norm.pdf(2.2, counts)
    assert loss_of(counting_model) == pytest.approx(-math.log(joint.sum()), abs=1e-5)
    expected = sum(q * math.log(q / p) for q, p in zip(guide, joint, strict=True))
    assert loss_of(counting_model, lambda: count_tails(0.6)) == pytest.approx(expected, abs=1e-4)
    assert infer_discrete(counting_model, temperature=0)() == joint.argmax()
    marginal = TraceEnum_ELBO().compute_marginals(counting_model, no_guide)["stop1"]
    assert marginal.probs.item() == pytest.approx(joint[1] / joint[1:].sum(), abs=1e-5)


def test_guide_may_enumerate_across_crossed_plates():
    def program(probs, observe):
        rows, columns = ppl.plate("rows", 2, dim=-2), ppl.plate("columns", 3, dim=-1)
        with rows:
            a = coin("a", probs)
        with columns:
            b = coin("b", probs)
        if observe:
            with rows, columns:
                ppl.factor("match", a * b)

    assert loss_of(lambda: program(0.3, True), lambda: program(0.3, False)) == pytest.approx(-0.54)
    with pytest.raises(NotImplementedError, match=r"'a', 'b'.*'columns', 'rows'"):
        loss_of(lambda: program(0.3, True))


def mixture_evidence(x, power=1.0):
    return math.log(stats.norm.pdf(x, [0, 1]) ** power @ [0.7, 0.3])


@pytest.mark.parametrize("how", [PARALLEL, SEQUENTIAL])
def test_minibatch_and_tensor_scales_stay_outside_the_sum(how):
    data = torch.arange(6.0)

    def model():
        with ppl.plate("rows", 6, subsample=[1, 4]) as rows, poutine.scale(scale=data[rows]):
            ppl.sample("x", dist.Normal(coin("z", 0.3, how), 1.0), obs=data[rows])

    assert loss_of(model) == pytest.approx(-3 * (mixture_evidence(1) + 4 * mixture_evidence(4)))


def test_scale_on_the_likelihood_alone_tempers_it():
    def model():
        z = coin("z", 0.3)
        with poutine.scale(scale=2.0):
            ppl.sample("x", dist.Normal(z, 1.0), obs=3 * ONE)

    assert loss_of(model) == pytest.approx(-mixture_evidence(3, power=2))


def test_masked_enumerated_rows_add_nothing():
    seen = torch.tensor([True, False])

    def model():
        with ppl.plate("rows", 2):
            z = ppl.sample("z", dist.Bernoulli(0.3).mask(seen), infer=PARALLEL)
            ppl.sample("x", dist.Normal(z, 1.0).mask(seen), obs=torch.tensor([2.0, math.nan]))

    assert loss_of(model) == pytest.approx(-mixture_evidence(2))


@pytest.mark.parametrize("in_guide", [False, True])
def test_impossible_states_leave_finite_gradients(in_guide):
    logit = torch.tensor(0.3, requires_grad=True)
    never = torch.tensor([0.0, 0.0, -math.inf])

    def guide():
        fn = dist.Categorical(logits=never + logit * torch.tensor([0.0, 1.0, 1.0]))
        return ppl.sample("a", fn, infer=PARALLEL)

    def model():
        b = ppl.sample("b", dist.Categorical(logits=torch.eye(3).log()[guide()]), infer=PARALLEL)
        ppl.factor("gain", torch.tensor([0.0, 1.0, -math.inf])[b])

    loss = TraceEnum_ELBO().differentiable_loss(model, guide if in_guide else no_guide)
    p = logit.sigmoid()
    expected = -p if in_guide else -(1 - p + p * math.e).log()
    assert_close(*((x, torch.autograd.grad(x, logit)) for x in (loss, expected)))


def test_local_draws_in_the_model_approach_the_integral():
    def model():
        z = ppl.sample("z", dist.Normal(0.0, 1.0))
        ppl.sample("x", dist.Normal(z, 1.0), obs=ONE)

    expected = -stats.norm.logpdf(1.0, scale=2**0.5)
    assert loss_of(config_enumerate(model, num_samples=20_000)) == pytest.approx(expected, abs=0.02)


def leaks_out_of_its_plate(reduce, how=PARALLEL):
    def model():
        with ppl.plate("rows", 2):
            z = coin("culprit", how=how)
        ppl.factor("victim", reduce(z))

    return model


def global_over_a_minibatch():
    z = coin("culprit")
    with ppl.plate("rows", 9, subsample_size=3):
        ppl.factor("victim", z)


def unlike_scales():
    z = coin("culprit")
    with poutine.scale(scale=2.0):
        coin("victim", 0.2 + z / 2)


def past_its_history():
    states = [coin(f"z{t}" if t else "culprit") for t in ppl.markov(range(3))]
    ppl.factor("victim", states[0])


def stale_alias():
    states = []
    for t in ppl.markov(range(3)):
        states.append(coin(f"z{t}" if t else "culprit"))
        if t == 2:
            ppl.factor("victim", states[0])


@pytest.mark.parametrize(
    "model",
    [
        leaks_out_of_its_plate(torch.sum),
        leaks_out_of_its_plate(lambda z: z.sum(-1, keepdim=True)),
        leaks_out_of_its_plate(torch.sum, SEQUENTIAL),
        global_over_a_minibatch,
        unlike_scales,
        past_its_history,
        stale_alias,
    ],
)
def test_structure_with_no_exact_answer_is_refused_by_name(model):
    with pytest.raises(ValueError, match=r"(?=.*'victim')(?=.*'culprit')"):
        loss_of(model)


def test_model_sum_outside_a_guide_plate_is_refused():
    def guide():
        with ppl.plate("rows", 3):
            return coin("local")

    def model():
        z = coin("overall")
        with ppl.plate("rows", 3):
            coin("local", 0.2 + z / 2)

    with pytest.raises(ValueError, match=r"'overall'.*'rows'.*'local'"):
        loss_of(model, guide)


def test_huge_table_is_refused_before_it_is_built():
    def model():
        fn = dist.Categorical(torch.ones(100))
        states = [ppl.sample(f"z{i}", fn, infer=PARALLEL) for i in range(6)]
        for i, j in itertools.combinations(range(6), 2):
            ppl.factor(f"pair{i}{j}", Vindex(torch.eye(100))[states[i], states[j]])

    with pytest.raises(ValueError, match=r"'z.', 'z.'.*above the limit"):
        loss_of(model)


@pytest.mark.parametrize(("how", "message"), [(PARALLEL, "z60.*markov"), (SEQUENTIAL, "z0.*runs")])
def test_long_unmarked_chain_is_refused_at_once(how, message):
    with pytest.raises(ValueError, match=message):
        loss_of(lambda: [coin(f"z{t}", how=how) for t in range(70)])


def test_site_that_cannot_be_enumerated():
    with pytest.raises(NotImplementedError, match=r"'count'.*Poisson"):
        loss_of(lambda: ppl.sample("count", dist.Poisson(1.0), infer=PARALLEL))
    with pytest.raises(ValueError, match=r"'z'.*'paralel'"):
        loss_of(lambda: coin("z", how={"enumerate": "paralel"}))


def shifted_mixture(obs=2 * ONE, how=PARALLEL):
    shift = ppl.sample("shift", dist.Normal(0.0, 1.0))
    z = coin("z", 0.3, how)
    ppl.sample("x", dist.Normal(z + shift, 1.0), obs=obs)
    return z, shift, ppl.sample("replica", dist.Normal(10 * z, 0.01 + z))


def test_marginals_and_draws_given_the_guide():
    def guide():
        ppl.sample("shift", dist.Delta(0.5 * ONE))

    expected = 0.3 * stats.norm.pdf(1.5, 1) / math.exp(mixture_evidence(1.5))
    elbo = TraceEnum_ELBO(num_particles=2)
    with pytest.warns(UserWarning, match="replica"):
        marginal = elbo.compute_marginals(shifted_mixture, guide)["z"]
    assert isinstance(marginal, dist.Bernoulli)
    assert marginal.probs.item() == pytest.approx(expected)
    with ppl.plate("draws", 5000):
        z, shift, replica = elbo.sample_posterior(shifted_mixture, guide)
    assert z.mean().item() == pytest.approx(expected, abs=0.025)
    assert (shift == 0.5).all() and (replica - 10 * z).abs().max() < 5


@pytest.mark.parametrize("how", [PARALLEL, SEQUENTIAL])
def test_infer_discrete_sees_outer_conditioning_and_is_traced_once(how):
    decode = infer_discrete(first_available_dim=-1, temperature=0)(shifted_mixture)
    for x, state in [(9.0, 1.0), (-9.0, 0.0)]:
        conditioned = poutine.condition(decode, {"x": x * ONE, "shift": 0 * ONE})
        trace = poutine.trace(conditioned).get_trace(None, how)
        assert_close(trace.nodes["z"]["value"], state * ONE)


def test_infer_discrete_keeps_its_minibatch():
    @infer_discrete
    def model():
        with ppl.plate("rows", 100, subsample_size=20) as rows:
            z = coin("z")
            ppl.sample("x", dist.Normal(z, 0.01), obs=(rows % 2).float())
        return z, (rows % 2).float()

    assert_close(*model())


def test_impossible_data_has_no_posterior():
    def model():
        ppl.factor("never", coin("z") - math.inf)

    assert loss_of(model) == math.inf
    with pytest.raises(ValueError, match="'z'"):
        infer_discrete(model)()
    with pytest.raises(ValueError, match="'z'"):
        TraceEnum_ELBO().compute_marginals(model, no_guide)


def test_config_enumerate_keeps_explicit_choices():
    @config_enumerate(default="sequential")
    def model():
        coin("plain", how={})
        coin("chosen")
        ppl.sample("real", dist.Normal(0.0, 1.0))

    nodes = poutine.trace(model).get_trace().nodes
    found = [nodes[name]["infer"].get("enumerate") for name in ("plain", "chosen", "real")]
    assert found == ["sequential", "parallel", None]
    with pytest.raises(ValueError, match="default"):
        config_enumerate(model, default="both")
