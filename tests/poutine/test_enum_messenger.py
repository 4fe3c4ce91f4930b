"""The dims that ``enum`` gives out, and that ``markov`` lets it reuse."""

import pytest
import torch

import ppl
import ppl.distributions as dist
from ppl import poutine


def coin(name, probs=0.5, **options):
    return ppl.sample(name, dist.Bernoulli(probs), infer={"enumerate": "parallel", **options})


def test_each_site_gets_the_next_dim_in_every_call():
    @poutine.enum(first_available_dim=-2)
    def model():
        with ppl.plate("rows", 5):
            fn = dist.OneHotCategorical(torch.ones(3))
            hot = ppl.sample("hot", fn, infer={"enumerate": "parallel"})
            values = hot, coin("a"), coin("b", expand=True), coin("c", num_samples=7)
        return [value.shape for value in values]

    assert model() == model() == [(3, 1, 3), (2, 1, 1), (2, 1, 1, 5), (7, 1, 1, 1, 5)]


def test_conditioned_site_is_left_alone():
    model = poutine.condition(lambda: coin("z"), {"z": torch.tensor(1.0)})
    assert poutine.enum(model, -1)() == 1.0


@pytest.mark.parametrize(
    ("history", "ranks"), [(0, [2, 2, 2, 2]), (1, [2, 3, 2, 3]), (2, [2, 3, 4, 2])]
)
def test_markov_reuses_dims_past_its_history(history, ranks):
    with poutine.enum(first_available_dim=-1):
        coin("before")
        found = [coin(f"z{t}").dim() for t in ppl.markov(range(4), history=history)]
        assert (found, coin("after").dim()) == (ranks, max(ranks) + 1)


def test_markov_as_nested_contexts():
    step = ppl.markov()
    with poutine.enum(first_available_dim=-1), step:
        a = coin("a")
        with step:
            b = coin("b")
            with step:
                c = coin("c")
    assert (a.dim(), b.dim(), c.dim()) == (1, 2, 1)


def test_parent_beyond_the_history_is_a_conflict():
    states = [0.0, 0.0]
    with pytest.raises(ValueError, match=r"'z2'.*history"), poutine.enum(first_available_dim=-1):
        for t in ppl.markov(range(3)):
            states.append(coin(f"z{t}", 0.2 + states[-2] / 2))


def test_markov_over_a_sequential_plate_and_a_broken_loop():
    with poutine.enum(first_available_dim=-1):
        for t in ppl.markov(ppl.plate("steps", 9)):
            rank = coin(f"z{t}").dim()
            if t == 4:
                break
        assert (rank, coin("after").dim()) == (1, 3)


def test_bad_arguments():
    with pytest.raises(ValueError, match="first_available_dim"):
        poutine.enum(first_available_dim=0)
    with pytest.raises(ValueError, match="history"):
        ppl.markov(history=-1)
