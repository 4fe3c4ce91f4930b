"""Regression, and what each guide gets wrong

An *autoguide* writes the guide for you, but you still choose its family, and the family decides
which errors you make. We fit one model with four of them, and compare each with NUTS, a sampler
that is slower but exact in the long run.

The data are 32 economics students from Spector and Mazzeo (1980), which come with statsmodels, and
20 members of a fitness club from Tenenhaus (1998), which come with scikit-learn.
"""

import lesson
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_linnerud
from statsmodels.datasets import spector

import ppl
import ppl.distributions as dist
from ppl.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from ppl.optim import ClippedAdam

picture = lesson.start(__doc__)

"""
## Logistic regression

Did a new way of teaching raise the chance of a better grade? The columns are a constant, the
student's earlier grade average (centred), and 1 for the new method. `.to_event(1)` makes the three
weights one random vector; lesson 3 explains it.
"""

students = spector.load_pandas().data
students["one"], students["GPA"] = 1.0, students.GPA - students.GPA.mean()
x = torch.tensor(students[["one", "GPA", "PSI"]].to_numpy(), dtype=torch.float32)
improved = torch.tensor(students.GRADE.to_numpy(), dtype=torch.float32)


def logistic(x, y):
    weights = ppl.sample("weights", dist.Normal(torch.zeros(3), 3.0).to_event(1))
    with ppl.plate("rows", len(x)):
        ppl.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)


def train(model, family, *data, steps=30_000):
    ppl.clear_param_store()  # Parameters are stored by name, so each fit starts afresh.
    guide = family(model)
    optimizer = ClippedAdam(lr=0.03, lrd=0.003 ** (1 / steps), clip_norm=100.0)
    SVI(model, guide, optimizer, Trace_ELBO()).run(steps, *data, progress_bar=False)
    return guide


def draw(model, guide, *data):
    return Predictive(model, guide=guide, num_samples=8000, parallel=True)(*data)


def sample_exactly(model, *data):
    mcmc = MCMC(NUTS(model), num_samples=4000, warmup_steps=500, disable_progbar=True)
    mcmc.run(*data)
    return mcmc.get_samples()


"""
| Guide | What it is | What it misses |
|---|---|---|
| MAP | the single most probable point | all uncertainty |
| Laplace | a normal at that point, with the curvature found there | skew: it sees only the peak |
| mean field | an independent normal for each number | correlation |
| full rank | one normal with a full covariance | skew and heavy tails |
"""

draws = {}
for name, family in {
    "MAP": autoguide.AutoDelta,
    "Laplace": autoguide.AutoLaplaceApproximation,
    "mean field": autoguide.AutoNormal,
    "full rank": autoguide.AutoMultivariateNormal,
}.items():
    guide = train(logistic, family, x, improved)
    if name == "Laplace":  # Training has found the peak; this measures its curvature.
        guide = guide.laplace_approximation(x, improved)
    draws[name] = draw(logistic, guide, x, improved)["weights"].squeeze(1)
draws["NUTS"] = sample_exactly(logistic, x, improved)["weights"]

print("effect of the new method on the log odds")
for name, weights in draws.items():
    print(f"{name:12}mean {weights[:, 2].mean():.2f}   sd {weights[:, 2].std():.2f}")

"""
The mean-field guide finds the right centre and is too sure of it. KL(q || posterior) punishes q
heavily for going where the posterior is thin, and only lightly for leaving parts out. The weights
are correlated, so their posterior is a tilted cloud, as the picture below shows. A guide that
cannot tilt shrinks until it fits inside.

## Robust regression

A normal likelihood finds a far-off point so surprising that it bends the line to meet it.
Student's t has heavier tails and can let the point go. That is a change of one line, and the
inference stays as it was. Here we predict a man's waist from his weight.
"""

pounds, waist, _ = torch.tensor(load_linnerud().target, dtype=torch.float32).T
weight = (pounds - 180) / 10


def line(x, y, robust):
    level = ppl.sample("level", dist.Normal(35.0, 10.0))
    slope = ppl.sample("slope", dist.Normal(0.0, 2.0))
    noise = ppl.sample("noise", dist.HalfNormal(5.0))
    mean = level + slope * x
    with ppl.plate("men", len(x)):
        ppl.sample(
            "y", dist.StudentT(3.0, mean, noise) if robust else dist.Normal(mean, noise), obs=y
        )


lines = {}
for name, robust in (("normal", False), ("Student-t", True)):
    guide = train(line, autoguide.AutoMultivariateNormal, weight, waist, robust)
    lines[name] = fit = draw(line, guide, weight, waist, robust)
    print(f"{name:12}slope {fit['slope'].mean():.2f} ± {fit['slope'].std():.2f}", end="   ")
    print(f"noise {fit['noise'].mean():.1f}")

_, axes = plt.subplot_mosaic([list(draws)[:4], ["lines"] * 4], figsize=(9, 5.6))
for name in list(draws)[:4]:
    axes[name].plot(*draws["NUTS"][:1500, ::2].T, ".", color="lightgrey", markersize=3)
    axes[name].plot(*draws[name][:500, ::2].T, ".", markersize=9 if name == "MAP" else 2)
    axes[name].set(title=name, xlabel="constant", xlim=(-5.5, 0.5), ylim=(-1.5, 6))
axes["MAP"].set_ylabel("new method (NUTS in grey)")
grid = torch.linspace(-4.5, 7, 50)
for name, fit in lines.items():
    band = (fit["level"] + fit["slope"] * grid).quantile(torch.tensor([0.05, 0.95]), dim=0)
    axes["lines"].fill_between(180 + 10 * grid, *band, alpha=0.4, label=f"{name}, 90% band")
axes["lines"].plot(pounds, waist, "k.")
axes["lines"].set(xlabel="weight (pounds)", ylabel="waist (inches)")
axes["lines"].legend()
plt.savefig(picture)

"""
The normal line is pulled up by the heaviest man. Student's t follows the others more closely, with
a lower slope and less noise.

## The check

The full-rank fits agree with NUTS. Errors in a mean are measured in posterior standard deviations.
"""

pairs = {
    "logistic weights": (draws["full rank"], draws["NUTS"]),
    "robust slope": (
        lines["Student-t"]["slope"],
        sample_exactly(line, weight, waist, True)["slope"],
    ),
}
for name, (fitted, exact) in pairs.items():
    lesson.check(f"{name}, error of mean", (fitted.mean(0) - exact.mean(0)) / exact.std(0), 0, 0.2)
    lesson.check(f"{name}, ratio of sds", fitted.std(0) / exact.std(0), 1, 0.2)
