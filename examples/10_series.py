"""A time series, and its forecast

In a time series each state depends on the one before it. A Python loop can say that, but it makes a
site for every step. `ppl.scan` says it once, and the same model then fits, checks and forecasts.

The data are the yearly flow of the Nile at Aswan from 1871 to 1970, from Cobb (1978). They come
with statsmodels. We hold back the last fifteen years.
"""

import lesson
import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import nile
from statsmodels.tsa.statespace.structural import UnobservedComponents

import ppl
import ppl.distributions as dist

picture = lesson.start(__doc__)
river = ppl.as_tensors(nile.load_pandas().data)
years, flow, known = river["year"], river["volume"] / 100, 85

"""
## The model

The river has a hidden `level` that drifts from year to year, and each reading is that level plus
noise. `scan` calls `step` with a *carry*, here last year's level, and with one row of its third
argument. `step` returns the next carry, and anything else to keep. Each `sample` inside it is one
site, whose first dim is time.
"""


def model(length, flow=None):
    drift = ppl.sample("drift", dist.LogNormal(-1.0, 0.7))
    noise = ppl.sample("noise", dist.LogNormal(0.0, 0.7))
    start = ppl.sample("start", dist.Normal(10.0, 3.0))

    def step(before, reading):
        level = ppl.sample("level", dist.Normal(before, drift))
        ppl.sample("flow", dist.Normal(level, noise), obs=reading)
        return level, None

    ppl.scan(step, start, flow, length=length)


fit = ppl.fit(model, known, flow[:known], progress_bar=False)
print(fit.summary(["drift", "noise"]), fit.diagnose(), sep="\n")

"""
## Does the model suit the data?

If the level explains all that one year says about the next, the errors around it are unrelated. So
we compare the correlation of successive errors with that in readings which the model makes up.
"""


def carry_over(errors):
    return (errors[:, 1:] * errors[:, :-1]).mean(1) / errors.square().mean(1)


draws = fit.predict()
seen, made = (carry_over(x - draws["level"]) for x in (flow[:known], draws["flow"]))
print(f"in the data: {seen.mean():.2f}; in made-up readings: {made.mean():.2f} ± {made.std():.2f}")

"""
## The forecast

Given more steps than were fitted, `predict` keeps the fitted levels and simulates onward. The band
widens, since the drift adds up.
"""

future = fit.predict(len(flow), num_samples=4000)
low, high = future["flow"].quantile(torch.tensor([0.05, 0.95]), 0)
plt.fill_between(years, low, high, alpha=0.25, label="90% of predicted readings")
plt.plot(years, future["level"].mean(0), label="level")
plt.plot(years[:known], flow[:known], "k.", label="fitted")
plt.plot(years[known:], flow[known:], "kx", label="held back")
plt.gca().set(xlabel="year", ylabel="flow (10¹⁰ m³)")
plt.legend(ncols=4, loc="upper right")
plt.savefig(picture)

"""
## The check

For known scales this model has an exact answer, the Kalman smoother. At the fitted scales it gives
nearly the same levels and forecast. Most of the years that were held back lie inside the band.
"""

variances = [float(draws[name].square().mean()) for name in ("noise", "drift")]
exact = UnobservedComponents(flow[:known].double().numpy(), "local level").smooth(variances)
lesson.check("levels", future["level"].mean(0)[:known], exact.smoothed_state[0], 0.3)
lesson.check("sd in 1970", future["flow"][:, -1].std(), exact.get_forecast(15).se_mean[-1], 0.2)
lesson.check("inside the band", ((low < flow) & (flow < high))[known:].float().mean(), 0.9, 0.15)
