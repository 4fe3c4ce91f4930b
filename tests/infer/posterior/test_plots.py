"""What the predictive pictures show."""

import numpy as np
import pandas as pd
import pytest
import torch

import ppl
import ppl.distributions as dist


def bins_of_data(posterior_at, family, y):
    def model(y):
        scale = ppl.sample("scale", dist.Exponential(1.0))
        with ppl.plate("rows", len(y)):
            ppl.sample("y", family(scale), obs=y)

    figure = posterior_at(model, {"scale": [1.0]}, y).plot_predictive()
    figure.canvas.draw()
    return figure.axes[0].patches[-1].get_data()[:2]


@pytest.mark.parametrize(
    "family",
    [dist.Poisson, lambda x: dist.Poisson(500 * x), lambda x: dist.NegativeBinomial(x / 3, 0.999)],
)
def test_zeros_have_a_bin_to_themselves(posterior_at, family):
    y = family(torch.ones(200)).sample().where(torch.arange(200) > 50, 0)
    heights, edges = bins_of_data(posterior_at, family, y)
    assert edges[:2].tolist() == [-0.5, 0.5] and heights[0] == (y == 0).sum()
    assert (heights * np.diff(edges)).sum() == pytest.approx(200)


@pytest.mark.parametrize(
    "family", [lambda x: dist.Cauchy(1000, x), lambda x: dist.LogNormal(0, 3 * x)]
)
def test_a_long_tail_does_not_crush_the_bulk(posterior_at, family):
    heights, _ = bins_of_data(posterior_at, family, family(torch.ones(500)).sample())
    assert heights.sum() == 500 and heights.max() < 150


def test_a_band_follows_a_covariate_or_a_plate(posterior_at):
    def model(days, x, y=None):
        slope = ppl.sample("slope", dist.Normal(0.0, 1.0))
        with ppl.plate("day", labels=days):
            ppl.sample("y", dist.Normal(slope * x, 0.01), obs=y)

    days, x = pd.date_range("2024-01-01", periods=3), torch.tensor([3.0, 1.0, 2.0])
    result = posterior_at(model, {"slope": [2.0]}, days, x, x)
    median, data = result.plot_predictive(against=pd.Series(x, name="dose")).axes[0].lines
    assert np.allclose(median.get_xydata(), [[1, 2], [2, 4], [3, 6]], atol=0.01)
    assert np.array_equal(data.get_xydata(), np.column_stack([x, x]))
    (median,) = result.plot_predictive(days[::-1], x, against="day").axes[0].lines
    assert np.allclose(median.get_ydata(), [4, 2, 6], atol=0.01)
    (panel,) = result.plot_predictive(against=["$b", None, "a"]).axes
    assert [label.get_text() for label in panel.get_xticklabels()] == [r"\$b", "a"]
    with pytest.raises(ValueError, match="a value for each row"):
        result.plot_predictive(against=[1, 2])
