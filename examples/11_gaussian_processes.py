"""Gaussian processes

A *Gaussian process* is a prior over whole functions. Its *kernel* says how alike the values at two
inputs are, and sums of kernels describe sums of effects. With normal noise the function can be
integrated out, which leaves only the kernel's few numbers to fit.

The data are monthly means of carbon dioxide at Mauna Loa from 1990 to 2001, measured by Keeling and
Whorf. They come with statsmodels. We hold back the last two years.
"""

import lesson
import matplotlib.pyplot as plt
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared
from statsmodels.datasets import co2

import ppl
from ppl.contrib import gp
from ppl.infer import SVI, Trace_ELBO

picture = lesson.start(__doc__)
monthly = co2.load_pandas().data["co2"]["1990":].resample("MS").mean()
# Kernel matrices are close to singular, so Gaussian processes want double precision.
ppm = torch.tensor(monthly.to_numpy()) - 360
years, known = torch.arange(len(ppm)).double() / 12, 120

"""
## A trend and a season

An `RBF` kernel gives smooth curves that forget their past over a `lengthscale`. A `Periodic` one
gives curves that repeat. We know that the period is a year, so we keep it out of the fit.
"""

trend = gp.kernels.RBF(1, variance=torch.tensor(100.0), lengthscale=torch.tensor(5.0))
season = gp.kernels.Periodic(1, variance=torch.tensor(5.0))
kernel = gp.kernels.Sum(trend, season)
process = gp.models.GPRegression(years[:known], ppm[:known], kernel).double()
season.period_unconstrained.requires_grad_(False)

"""
The process has a `model` and a `guide`, like any other. No parameter has a prior here, so SVI
maximises the likelihood of the data.
"""

svi = SVI(process.model, process.guide, ppl.optim.Adam(lr=0.03), Trace_ELBO())
svi.run(600, progress_bar=False)
print(
    f"noise: {process.noise.sqrt():.2f} ppm; the trend's lengthscale: {trend.lengthscale:.1f} years"
)

"""
## Prediction

Calling the process gives the mean and variance at new inputs. `noiseless=False` adds the noise of a
reading. To be uncertain about the kernel too, give a parameter a prior, as in
`trend.lengthscale = PyroSample(dist.LogNormal(2.0, 1.0))`, and pass `process.model` to `NUTS`.
"""

with torch.no_grad():
    mean, variance = process(years, noiseless=False)
reach = 2 * variance.sqrt()
plt.fill_between(1990 + years, 360 + mean - reach, 360 + mean + reach, alpha=0.4, label="± 2 sds")
plt.plot(1990 + years[:known], 360 + ppm[:known], "k.", markersize=3, label="fitted")
plt.plot(1990 + years[known:], 360 + ppm[known:], "kx", markersize=4, label="held back")
plt.gca().set(xlabel="year", ylabel="carbon dioxide (ppm)")
plt.legend()
plt.savefig(picture)

"""
## The check

With the same kernel, scikit-learn predicts the same means.
"""

same = trend.variance.item() * RBF(trend.lengthscale.item())
same += season.variance.item() * ExpSineSquared(season.lengthscale.item(), season.period.item())
theirs = GaussianProcessRegressor(same, alpha=process.noise.item(), optimizer=None)
theirs.fit(years[:known, None], ppm[:known])
lesson.check("means", mean, theirs.predict(years[:, None]), 0.01)
