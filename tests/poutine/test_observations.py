import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

import ppl
from ppl import distributions as dist
from ppl import poutine

NAN = math.nan


def log_density(fn, data, conditioned=False, **options):
    def model():
        ppl.sample("reading", fn, obs=None if conditioned else data, **options)

    program = poutine.condition(model, {"reading": data}) if conditioned else model
    return poutine.trace(program).get_trace().log_prob_sum()


HOLDERS = {
    "list": list,
    "tuple": tuple,
    "bools": lambda x: [bool(i) for i in x],
    "tensors": lambda x: [torch.tensor(i) for i in x],
    "long": torch.tensor,
    "bool": lambda x: torch.tensor(x).bool(),
    "uint8": lambda x: torch.tensor(x, dtype=torch.uint8),
    "float64 array": lambda x: np.array(x, dtype=float),
    "reversed uint16": lambda x: np.array(x[::-1], dtype=np.uint16)[::-1],
    "big-endian": lambda x: np.array(x, dtype=">f4"),
    "series": lambda x: pd.Series(x, index=[9, 8, 7]),
    "Int64": lambda x: pd.Series(x, dtype="Int64"),
    "boolean": lambda x: pd.Series(x).astype("boolean"),
    "numeric category": lambda x: pd.Series(x, dtype="category"),
    "labels": lambda x: pd.Series([["no", "yes"][i] for i in x], dtype="category"),
}
FAMILIES = [
    (lambda: dist.Bernoulli(0.3), stats.bernoulli(0.3).logpmf),
    (lambda: dist.Categorical(torch.tensor([0.7, 0.3])), stats.bernoulli(0.3).logpmf),
    (lambda: dist.Poisson(2.0), stats.poisson(2).logpmf),
    (lambda: dist.Binomial(4, 0.3), stats.binom(4, 0.3).logpmf),
    (lambda: dist.MultivariateNormal(torch.zeros(3), torch.eye(3)), stats.norm.logpdf),
]


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("conditioned", [False, True])
def test_any_container_scores_like_a_clean_tensor(holder, conditioned):
    for make, oracle in FAMILIES:
        actual = log_density(make(), HOLDERS[holder]([1, 0, 0]), conditioned)
        assert_close(actual, torch.tensor(oracle([1, 0, 0]).sum(), dtype=torch.float32))


def test_data_takes_the_precision_of_the_distribution():
    actual = log_density(dist.Normal(torch.zeros((), dtype=torch.float64), 1.0), 0.1)
    assert actual.item() == pytest.approx(stats.norm.logpdf(0.1), abs=1e-14)


def test_float64_tensor_works_or_names_the_cause():
    data = torch.ones(2, dtype=torch.float64)
    assert log_density(dist.Normal(0.0, 1.0), data) == pytest.approx(2 * stats.norm.logpdf(1))

    class Projected(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value @ torch.ones(2))

    with pytest.raises(RuntimeError, match=r"(?s)'reading'.*value has dtype torch.float64"):
        log_density(Projected(0.0, 1.0), data)


@pytest.mark.parametrize(
    "data", [["a", "b"], "1", [[1.0], [1.0, 2.0]], {"a": 1}, pd.Series(["1", "2"])], ids=repr
)
def test_data_that_is_not_numbers_is_named(data):
    with pytest.raises(TypeError, match="'reading'"):
        log_density(dist.Normal(0.0, 1.0), data)


@pytest.mark.parametrize(
    "data",
    [
        torch.tensor([1.0, NAN, 0.0]),
        [1, None, 0],
        np.ma.masked_array([1, 5, 0], [False, True, False]),
        pd.Series([1, None, 0], dtype="Int64"),
        pd.Series([True, None, False], dtype="boolean"),
        pd.Series(["yes", None, "no"], dtype="category"),
    ],
    ids=["tensor", "list", "masked", "Int64", "boolean", "labels"],
)
@pytest.mark.parametrize("conditioned", [False, True])
def test_gaps_are_an_error_unless_skipped(data, conditioned):
    for make, oracle in FAMILIES[:4]:
        with pytest.raises(
            ValueError, match=r"'reading' observes 1 NaN out of 3.*missing=\"skip\""
        ):
            log_density(make(), data, conditioned)
        actual = log_density(make(), data, conditioned, missing="skip")
        assert actual.item() == pytest.approx(oracle([1, 0]).sum(), rel=1e-5)


def test_nan_error_counts_only_unmasked_entries():
    data, keep = torch.tensor([NAN, NAN, 1.0]), torch.tensor([True, False, True])
    with pytest.raises(ValueError, match="observes 1 NaN"):
        log_density(dist.Normal(0.0, 1.0, validate_args=False).mask(keep).to_event(1), data)


def test_skipping_inside_events():
    data = torch.tensor([[1.0, NAN], [NAN, NAN], [2.0, 3.0]])
    independent = dist.Normal(torch.zeros(2), 1.0).to_event(1)
    actual = log_density(independent, data, missing="skip")
    assert actual.item() == pytest.approx(stats.norm.logpdf([1, 2, 3]).sum())
    actual = log_density(independent.mask(torch.tensor([True, True, False])), data, missing="skip")
    assert actual.item() == pytest.approx(stats.norm.logpdf(1))
    joint = dist.MultivariateNormal(torch.zeros(2), torch.eye(2))
    actual = log_density(joint, data[1:], missing="skip")
    assert actual.item() == pytest.approx(stats.norm.logpdf([2, 3]).sum())
    with pytest.raises(ValueError, match="'reading' has 1 events that are only partly NaN"):
        log_density(joint, data, missing="skip")


MASKS = st.one_of(st.booleans(), st.lists(st.booleans(), min_size=4, max_size=4))


@given(outer=MASKS, inner=MASKS, padding=st.sampled_from([NAN, -1.0, math.inf]))
@settings(derandomize=True, max_examples=40, deadline=None)
def test_nested_masks_hide_padding_from_value_and_gradient(outer, inner, padding):
    keep = np.broadcast_to(np.logical_and(outer, inner), 4)
    data = np.where(keep, [1.0, 2.0, 3.0, 4.0], padding)
    rate = torch.tensor(2.0, requires_grad=True)
    with poutine.trace() as tracer, poutine.mask(mask=outer), poutine.mask(mask=inner):
        ppl.sample("wait", dist.Exponential(rate), obs=data)
    total = tracer.trace.log_prob_sum() + 0 * rate
    total.backward()
    assert total.item() == pytest.approx(stats.expon(scale=0.5).logpdf(data[keep]).sum(), rel=1e-5)
    assert rate.grad.item() == pytest.approx((0.5 - data[keep]).sum())


def test_obs_mask_imputes_nan_data():
    level = torch.tensor(0.0, requires_grad=True)

    def model():
        with ppl.plate("rows", 3):
            seen = np.array([True, False, True])
            return ppl.sample("reading", dist.Normal(level, 1.0), obs=[1, NAN, 2], obs_mask=seen)

    imputed = poutine.condition(model, {"reading_unobserved": torch.full((3,), 4.0)})
    trace = poutine.trace(imputed).get_trace()
    trace.log_prob_sum().backward()
    assert trace.nodes["_RETURN"]["value"].tolist() == [1, 4, 2]
    assert trace.log_prob_sum().item() == pytest.approx(stats.norm.logpdf([1, 4, 2]).sum())
    assert level.grad == 7


def test_imputed_categories_can_index():
    with poutine.trace():
        fn = dist.Categorical(torch.tensor([0.0, 0.0, 1.0]))
        value = ppl.sample("kind", fn, obs=[1, None], obs_mask=[True, False])
    assert_close(value, torch.tensor([1, 2]))


def test_bad_masks_are_named():
    with pytest.raises(ValueError, match="bool"):
        poutine.mask(mask=torch.ones(2))
    with pytest.raises(ValueError, match="'reading' has an obs_mask"):
        log_density(dist.Normal(0.0, 1.0), [1.0, 2.0], obs_mask=[True] * 3)


@pytest.mark.parametrize("fn", [dist.Normal(0.0, 1.0), dist.Poisson(1.0)])
def test_numbers_read_as_labels_are_not_scored_by_position(fn):
    with pytest.raises(TypeError, match="'reading' are labels"):
        log_density(fn, pd.Series(["1", "10", "2"], dtype="category"))
