"""Summaries, ArviZ and pictures. These pass with ArviZ 0.23 and 1.x."""

import shutil
import sys
from functools import partial
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import scipy.stats
import torch
from matplotlib import pyplot

import ppl
import ppl.distributions as dist
from ppl.common.optional import import_extra

matplotlib.use("Agg")
az = import_extra("arviz", "arviz")
fit = partial(ppl.fit, progress_bar=False)


def test_summary_has_the_exact_moments_under_the_labels(counties):
    table, mean, sd = counties.fit.summary(prob=0.8), counties.mean[3], counties.sd[3]
    exact = {"mean": mean, "sd": sd, "10%": mean - 1.2816 * sd, "90%": mean + 1.2816 * sd}
    assert table["level[Becker]"] == pytest.approx(exact, abs=0.1 * sd)
    assert table.to_dataframe().loc["level[Becker]"].to_dict() == table["level[Becker]"]
    assert len(str(table).splitlines()) == 11 and "excess[Dodge]" in table._repr_html_()
    assert list(counties.fit.summary("slope")) == ["slope"]
    with pytest.raises(ValueError, match="no site 'slop'"):
        counties.fit.summary(["slop"])


def test_long_sites_are_shortened_in_print_only_and_names_stay_text():
    def model():
        with ppl.plate("units", labels=[f"<{i}>$^$" for i in range(30)], dim=-2):
            ppl.sample("z", dist.Normal(0.0, 1.0))

    result = fit(model, steps=1)
    table = result.summary()
    assert len(table) == 30 and "... 20 more" in str(table)
    assert "z[&lt;0&gt;$^$]" in table._repr_html_()
    assert result.to_arviz().posterior["z"].dims == ("chain", "draw", "units")
    result.plot_marginals().canvas.draw()
    pyplot.close("all")


def test_export_has_labels_and_the_pointwise_likelihood(counties):
    names, county, floor, radon = counties.data
    data = counties.fit.to_arviz()
    assert list(data.posterior["county"].values) == names
    assert data.posterior_predictive["radon"].dims == ("chain", "draw", "homes")
    assert np.array_equal(data.observed_data["radon"], radon)
    level, slope = (data.posterior[name].values for name in ("level", "slope"))
    trend = level[..., county] + slope[..., None] * floor.numpy()
    expected = scipy.stats.norm.logpdf(radon, trend, 0.5)
    assert np.allclose(data.log_likelihood["radon"], expected, atol=1e-3)
    assert (data.posterior_predictive["radon"].values - trend).std() == pytest.approx(0.5, rel=0.02)
    found = float(az.summary(data).loc["level[Dodge]", "mean"])
    assert found == pytest.approx(counties.mean[-1], abs=0.03)


@pytest.mark.filterwarnings("ignore:The inplace keyword")  # ArviZ 0.23 under pandas 3.1.
def test_loo_prefers_the_true_model(counties):
    def pooled(radon):
        mean = ppl.sample("mean", dist.Normal(0.0, 5.0))
        with ppl.plate("homes", len(radon)):
            ppl.sample("radon", dist.Normal(mean, 2.0), obs=radon)

    y = counties.data[-1].numpy()
    exports = {"pooled": fit(pooled, y).to_arviz(), "counties": counties.fit.to_arviz()}
    variance = 1 / (1 / 25 + 39 / 4)
    exact = scipy.stats.norm.logpdf(y, variance * (y.sum() - y) / 4, np.sqrt(variance + 4)).sum()
    loo = az.loo(exports["pooled"])
    assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(exact, abs=0.15)
    assert az.compare(exports).index[0] == "counties"


def test_mcmc_exports_through_the_same_converter(counties):
    mcmc = ppl.infer.MCMC(ppl.infer.NUTS(counties.model), 600, num_chains=2, disable_progbar=True)
    mcmc.run(*counties.data)
    data = mcmc.to_arviz()
    assert data.log_likelihood["radon"].shape == (2, 600, 40)
    assert data.sample_stats["diverging"].shape == (2, 600)
    assert "excess[Aitkin]" in az.summary(data).index


def test_missing_extra_says_how_to_install_it(counties, monkeypatch):
    monkeypatch.setitem(sys.modules, "arviz", None)
    with pytest.raises(ImportError, match="pip install arviz"):
        counties.fit.to_arviz()


def test_pictures_show_the_fit(counties):
    curve = counties.fit.plot_loss().axes[0].lines[0]
    assert np.array_equal(curve.get_ydata(), counties.fit.losses)
    panels = counties.fit.plot_marginals().axes
    assert [panel.get_title() for panel in panels] == ["mean", "slope", "level", "excess"]
    assert [label.get_text() for label in panels[2].get_yticklabels()] == counties.data[0]
    (panel,) = counties.fit.plot_predictive().axes
    assert panel.patches[-1].get_data().values.sum() == 40
    pyplot.close("all")


def edges(graph):
    lines = [line.split() for line in graph.source.replace("]", " ").splitlines()]
    names = {
        line[0]: line[1].removeprefix("[label=") for line in lines if "label=" in "".join(line[1:2])
    }
    return {(names[line[0]], names[line[2]]) for line in lines if "->" in line}


def test_graph_has_the_direct_dependencies(counties):
    graph = ppl.render_model(counties.model, counties.data)
    assert edges(graph) == {("mean", "level"), ("level", "radon"), ("slope", "radon")}
    assert graph.source.count("subgraph cluster") == 2

    def model(y=None):
        k = ppl.sample("k", dist.Categorical(torch.ones(2)))
        center = ppl.deterministic("center", ppl.param("table", torch.zeros(2))[k])
        ppl.sample("y", dist.Normal(center, 1.0), obs=y)

    assert edges(ppl.render_model(model)) == {("k", "y")}
    graph = ppl.render_model(model, [(), (1.0,)], render_params=True, render_deterministic=True)
    assert edges(graph) == {("k", "center"), ("table", "center"), ("center", "y")}
    assert "gray80;0.5" in graph.source and len(ppl.get_param_store()) == 0


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs the Graphviz programs")
def test_any_name_stays_plain_text(tmp_path):
    names = ["<b>x</b>", "a:b", 'q"r', "back\\N", "end\\", "node", "&amp;", "θ[0]"]

    def model():
        value = torch.tensor(0.0)
        with ppl.plate("<i>plate</i>", 2):
            for name in names:
                value = ppl.sample(name, dist.Normal(value, 1.0))

    ppl.render_model(model, filename=tmp_path / "model.svg", render_distributions=True)
    texts = {node.text for node in ElementTree.parse(tmp_path / "model.svg").findall(".//{*}text")}
    assert texts == {*names, *(f"{name} ~ Normal" for name in names), "<i>plate</i>"}
