"""Survival times that are censored

A study ends before all of its patients have died. For those who are still alive we know only that
they lived *at least* so long: their times are *censored*. Dropping them, or counting them as
deaths, makes survival look shorter than it is.

The data are 69 patients of the Stanford heart transplant programme, from Miller (1976). They come
with statsmodels.
"""

import arviz as az
import lesson
import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import heart
from statsmodels.duration.survfunc import SurvfuncRight

import ppl
import ppl.distributions as dist

picture = lesson.start(__doc__)
patients = ppl.as_tensors(heart.load_pandas().data)
years, is_alive = patients["survival"] / 365, patients["censors"] == 0
decades = (patients["age"] - 45) / 10
print(f"{is_alive.sum()} of {len(years)} patients were alive when last seen")

"""
## Two models

`Censored` wraps the distribution of the true time. A row that is flagged in `right` is scored by
the chance of lasting that long or longer, and any other row by its density.

The first model is exponential: the risk of dying is the same on every day. The second is a gamma
distribution, which has the exponential as its case of shape 1. A shape below 1 means that the risk
is highest just after the operation. In both, each decade of age multiplies the mean time by
`exp(effect)`.
"""


def model(decades, years, is_alive, has_shape):
    level = ppl.sample("level", dist.Normal(0.0, 2.0))
    effect = ppl.sample("effect", dist.Normal(0.0, 1.0))
    shape = ppl.sample("shape", dist.LogNormal(0.0, 1.0)) if has_shape else 1.0
    with ppl.plate("patients", len(decades)):
        lifetime = dist.Gamma(shape, shape / (level + effect * decades).exp())
        ppl.sample("years", dist.Censored(lifetime, right=is_alive), obs=years)


fits = {
    name: ppl.fit(model, decades, years, is_alive, name == "gamma", progress_bar=False)
    for name in ("exponential", "gamma")
}
print(fits["gamma"].summary())

"""
## Which predicts better?

Leave-one-out cross-validation (LOO) estimates how well a model would predict each patient from the
others. A censored patient counts like any other. A higher `elpd` is better, and a difference
matters once it is a few times its standard error, `dse`.
"""

table = az.compare({name: fit.to_arviz() for name, fit in fits.items()})
print(table[["elpd_diff", "dse"]].round(1))

"""
The picture shows why the gamma wins. Kaplan and Meier's estimate of the share who survive assumes
no family, and drops steeply in the first months. The exponential cannot follow it. Predictions from
`Censored` are the true times, so they show the whole curve.
"""

steps = SurvfuncRight(years.numpy(), ~is_alive.numpy())
plt.step([0, *steps.surv_times], [1, *steps.surv_prob], "k", where="post", label="Kaplan-Meier")
grid, curves = torch.linspace(0, 4, 81), {}
for name, fit in fits.items():
    curves[name] = (fit.predict()["years"].flatten()[:, None] > grid).float().mean(0)
    plt.plot(grid, curves[name], label=name)
plt.gca().set(xlabel="years since the transplant", ylabel="share alive", ylim=(0, 1))
plt.legend()
plt.savefig(picture)

"""
## The check

The gamma model ranks first, and its share alive after a year agrees with Kaplan and Meier's.
"""

lesson.check("rank of the gamma model", table["rank"]["gamma"], 0, 0)
lesson.check(
    "alive after a year", curves["gamma"][20], steps.surv_prob[steps.surv_times < 1][-1], 0.1
)
