import math

import pytest
import torch
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl import poutine


def model(count=1.0):
    ppl.param("weights", torch.zeros(12, 5))
    ppl.sample("vector", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    keep = torch.tensor([True, False, True])
    with ppl.plate("rows", 3), poutine.scale(scale=2.0), poutine.mask(mask=keep):
        ppl.sample("coin", dist.Bernoulli(0.5))
        ppl.sample("count", dist.Poisson(2.0), obs=torch.full((3,), count))
    ppl.sample("last", dist.Normal(0.0, 1.0))


def test_log_probs_are_scaled_masked_filtered_and_memoised():
    trace, each = poutine.trace(model).get_trace(), stats.poisson.logpmf(1, 2)
    total = trace.log_prob_sum(lambda name, site: site["is_observed"])
    assert total.item() == pytest.approx(4 * each)
    assert trace.log_prob_sum(lambda name, site: name == "count") is total
    trace.compute_log_prob(lambda name, site: name == "count")
    site = trace.nodes["count"]
    assert site["log_prob"].tolist() == pytest.approx([2 * each, 0, 2 * each])
    assert site["unscaled_log_prob"].tolist() == pytest.approx([each, 0, each])
    assert "log_prob" not in trace.nodes["vector"]
    first = site["log_prob"]
    trace.compute_log_prob()
    assert site["log_prob"] is first


def test_score_function_is_not_scaled():
    trace = poutine.trace(model).get_trace()
    trace.compute_score_parts()
    parts = trace.nodes["coin"]["score_parts"]
    assert parts.score_function[0].item() == pytest.approx(math.log(0.5))
    assert parts.log_prob[0].item() == pytest.approx(2 * math.log(0.5))


def test_a_density_error_names_the_site_and_shows_shapes_up_to_it():
    with pytest.raises(ValueError, match=r"(?s)site 'count'.*vector dist") as caught:
        poutine.trace(model).get_trace(-1.0).log_prob_sum()
    assert "last" not in str(caught.value)


@pytest.mark.parametrize("method", ["log_prob_sum", "compute_log_prob", "compute_score_parts"])
def test_nan_and_plus_infinity_warn_by_name(method):
    def score(value):
        getattr(poutine.trace(ppl.factor).get_trace("bonus", torch.tensor(value)), method)()

    score(-math.inf)
    for value in (math.nan, math.inf):
        with pytest.warns(UserWarning, match="'bonus'"):
            score(value)
        with ppl.validation_enabled(False):
            score(value)


def test_format_shapes():
    table = poutine.trace(model).get_trace().format_shapes(last_site="rows")
    assert table.splitlines() == [
        "Trace Shapes:",
        " Param Sites:",
        "      weights 12 5",
        "Sample Sites:",
        "  vector dist      | 2",
        "        value      | 2",
        "    rows dist      |",
        "        value    3 |",
    ]


def test_kinds_of_nodes():
    trace = poutine.util.prune_subsample_sites(poutine.trace(model).get_trace())
    assert trace.param_nodes == ["weights"]
    assert trace.observation_nodes == ["count"]
    assert trace.reparameterized_nodes == ["vector", "last"]
    assert trace.nonreparam_stochastic_nodes == ["coin"]
    assert list(poutine.trace(model, param_only=True).get_trace()) == ["weights"]


def test_graph_methods():
    trace = poutine.Trace()
    for edge in ("bc", "ab", "ac"):
        trace.add_edge(*edge)
    assert trace.topological_sort() == trace.topological_sort(reverse=True)[::-1] == list("abc")
    smaller = trace.copy()
    smaller.remove_node("b")
    assert list(smaller.edges) == [("a", "c")]
    assert (trace.predecessors("c"), trace.successors("a")) == ({"a", "b"}, {"b", "c"})


def test_a_name_used_twice_is_an_error():
    with poutine.trace():
        ppl.sample("a", dist.Normal(0.0, 1.0))
        with pytest.raises(RuntimeError, match="Multiple sample sites named 'a'"):
            ppl.sample("a", dist.Normal(0.0, 1.0))
        with pytest.raises(RuntimeError, match="'a' is already in the trace"):
            ppl.param("a", torch.zeros(()))
