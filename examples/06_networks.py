"""Neural networks

A network can play two parts. In a *variational autoencoder* (VAE) its weights are plain parameters,
and each data point has a latent. In a *Bayesian neural network* the weights are the latents.

The data are the 8 by 8 digits of Alpaydin and Kaynak (1998), which come with scikit-learn, and
Pacific sea temperatures from NOAA, which come with statsmodels.
"""

import tempfile
import warnings
from pathlib import Path

import lesson
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from statsmodels.datasets import elnino
from torch import nn

import ppl
import ppl.distributions as dist
from ppl.infer import MCMC, NUTS, SVI, Predictive, RenyiELBO, Trace_ELBO
from ppl.infer.autoguide import AutoMultivariateNormal, init_to_sample
from ppl.nn import PyroModule, PyroSample
from ppl.optim import ClippedAdam

picture = lesson.start(__doc__)
pixels, labels = load_digits(return_X_y=True)
images = torch.tensor(pixels > 7).float()
training, held_out = images[:1600], images[1600:]

"""
## A variational autoencoder

The model says that each image has a *code* of two numbers, which a decoder turns into the odds of
ink at each pixel. A guide with parameters for every image would grow with the data, and would know
nothing of a new image. So the guide is a network too: the encoder looks at an image and names the
normal for its code. This is *amortised* inference.

`ppl.module` hands a network's weights to the optimizer. Model and guide name the same plate, and so
share each minibatch.
"""


def make_vae(steps):
    ppl.clear_param_store()
    decoder = nn.Sequential(nn.Linear(2, 64), nn.Softplus(), nn.Linear(64, 64))
    encoder = nn.Sequential(nn.Linear(64, 64), nn.Softplus(), nn.Linear(64, 4))

    def model(images, batch=None):
        ppl.module("decoder", decoder)
        with ppl.plate("images", len(images), subsample_size=batch) as rows:
            code = ppl.sample("code", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            ppl.sample("ink", dist.Bernoulli(logits=decoder(code)).to_event(1), obs=images[rows])

    def guide(images, batch=None):
        ppl.module("encoder", encoder)
        with ppl.plate("images", len(images), subsample_size=batch) as rows:
            loc, log_scale = encoder(images[rows]).chunk(2, dim=-1)
            ppl.sample("code", dist.Normal(loc, log_scale.exp()).to_event(1))

    annealed = Trace_ELBO(kl_weight=lambda step: min(1.0, step / 2000))
    optimizer = ClippedAdam(lr=0.01, lrd=0.02 ** (1 / steps), clip_norm=1e4)
    return SVI(model, guide, optimizer, annealed), encoder, decoder


"""
An untrained decoder has no use for the code, so the quickest way to raise the ELBO is for the guide
to copy the prior, and then the decoder never learns to use it. `kl_weight` *anneals* the pull
towards the prior: here it starts at 0, and reaches its true strength of 1 at step 2,000, by when
the codes mean something.

A checkpoint holds the weights, the optimizer, the step count and the random state. Here we stop
halfway, throw everything away, and go on from the file, exactly as if nothing had happened.
"""

steps = 12_000
with tempfile.TemporaryDirectory() as folder:
    checkpoint = Path(folder) / "vae.safetensors"
    svi, encoder, decoder = make_vae(steps)
    svi.run(steps // 2, training, 32, checkpoint=checkpoint, progress_bar=False)

    svi, encoder, decoder = make_vae(steps)
    svi.load(checkpoint)
    print("resuming at step", svi.step_count)
    svi.run(steps // 2, training, 32, progress_bar=False)

"""
How good is the model? The ELBO on new images is only a lower bound on their log likelihood. Taking
many draws and averaging the *ratios* p / q before the logarithm gives a tighter one, the
importance-weighted bound. With only two latents we can also integrate on a grid, for the truth.
"""

bounds = {
    name: -elbo.loss(svi.model, svi.guide, held_out) / len(held_out)
    for name, elbo in {
        "ELBO": Trace_ELBO(num_particles=100, vectorize_particles=True),
        "importance-weighted": RenyiELBO(alpha=0, num_particles=1000, vectorize_particles=True),
    }.items()
}
with torch.no_grad():
    grid = torch.cartesian_prod(*[torch.linspace(-5, 5, 201)] * 2)
    log_mass = dist.Normal(0.0, 1.0).log_prob(grid).sum(-1).log_softmax(0)
    logits, codes = decoder(grid), encoder(images)[:, :2]
    log_likelihood = held_out @ logits.T - nn.functional.softplus(logits).sum(-1)
    bounds["exact"] = (log_likelihood + log_mass).logsumexp(-1).mean().item()
for name, bound in bounds.items():
    print(f"{name:21}{bound:.2f} per image")

"""
## A Bayesian neural network

We learn the sea's temperature through the year, from twenty years in which June to September are
hidden. In a `PyroModule`, a weight that is set to a `PyroSample` becomes a latent with that prior.
The posterior over weights is then a distribution over curves.
"""

sea = torch.tensor(elnino.load_pandas().data.iloc[10:30, 1:].to_numpy()).float()
months = torch.linspace(-2, 2, 12).expand(20, 12)
seen = (months < -0.3) | (months > 1)
x, y = months[seen], (sea[seen] - 23) / 2


def random_layer(inputs, outputs, spread):
    layer = PyroModule[nn.Linear](inputs, outputs)
    layer.weight = PyroSample(dist.Normal(0.0, spread).expand([outputs, inputs]).to_event(2))
    layer.bias = PyroSample(dist.Normal(0.0, spread).expand([outputs]).to_event(1))
    return layer


class Curve(PyroModule):
    def __init__(self):
        super().__init__()
        self.hidden, self.output = random_layer(1, 5, 1.5), random_layer(5, 1, 1.0)

    def forward(self, x, y=None):
        noise = ppl.sample("noise", dist.HalfNormal(0.5))
        mean = ppl.deterministic("mean", self.output(self.hidden(x[:, None]).tanh()).squeeze(-1))
        with ppl.plate("readings", len(x)):
            ppl.sample("y", dist.Normal(mean, noise), obs=y)


ppl.clear_param_store()
network, steps = Curve(), 60_000
guide = AutoMultivariateNormal(network, init_loc_fn=init_to_sample)
optimizer = ClippedAdam(lr=0.01, lrd=0.02 ** (1 / steps), clip_norm=1e3)
SVI(network, guide, optimizer, Trace_ELBO()).run(steps, x, y, progress_bar=False)
mcmc = MCMC(NUTS(network, target_accept_prob=0.95), 2000, 500, disable_progbar=True)
with warnings.catch_warnings(action="ignore"):  # Of the weights, which mix slowly: see below.
    mcmc.run(x, y)

year = torch.linspace(-2, 2, 45)
curves = {
    "full-rank guide": Predictive(network, guide=guide, num_samples=1500, parallel=True),
    "NUTS": Predictive(network, mcmc.get_samples(), parallel=True),
}
curves = {name: 23 + 2 * predict(year)["mean"].squeeze(1) for name, predict in curves.items()}
for name, draws in curves.items():
    print(f"{name:17}sd in March {draws[:, 8].std():.2f} °C, in July {draws[:, 24].std():.2f} °C")

_, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.6), width_ratios=[1, 1, 1.3])
left.scatter(*codes.T, c=labels, cmap="tab10", s=3)
left.set_title("Codes, coloured by digit")
with torch.no_grad():
    tiles = decoder(torch.cartesian_prod(*[torch.linspace(-2, 2, 7)] * 2)).sigmoid()
tiles = nn.functional.pad(tiles.view(7, 7, 8, 8), (1, 1, 1, 1))
middle.imshow(tiles.flip(1).permute(1, 2, 0, 3).reshape(70, 70), cmap="gray_r")
middle.set(title="What the decoder draws there", xticks=[], yticks=[])
for name, draws in curves.items():
    band = draws.quantile(torch.tensor([0.05, 0.95]), dim=0)
    right.fill_between(6.5 + 2.75 * year, *band, alpha=0.4, label=name)
right.plot(6.5 + 2.75 * x, sea[seen], "k.", markersize=3)
right.set(title="90% bands of the curve", xlabel="month", ylabel="°C")
right.legend()
plt.savefig(picture)

"""
The hidden units can swap places and signs without changing the curve, so the posterior has many
equal peaks, and a normal guide covers part of one. It gets the curve right where there are data,
and is too sure where there are none. Judge such a fit by its predictions, never by its weights.

## The check

The autoencoder's tighter bound must be near the exact value. Where there are data, the network's
mean curve must match that of NUTS.
"""

lesson.check("importance-weighted bound", bounds["importance-weighted"], bounds["exact"], 0.3)
near_data = (year < -0.5) | (year > 1.2)
fitted, exact = (draws.mean(0)[near_data] for draws in curves.values())
lesson.check("mean curve near the data, in °C", fitted, exact, 0.2)
