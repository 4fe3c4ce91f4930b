"""Model, guide and ELBO

A coin lands heads 14 times in 20. How biased is it? This question has an exact answer, which makes
it the right place to see what variational inference does.
"""

import lesson
import matplotlib.pyplot as plt
import torch

import ppl
import ppl.distributions as dist
from ppl.distributions import constraints
from ppl.infer import SVI, Trace_ELBO
from ppl.optim import ClippedAdam

picture = lesson.start(__doc__)  # From examples/lesson.py: reads --seed and --picture.
flips = torch.tensor([1.0] * 14 + [0.0] * 6)

"""
## The model

A model is a function that tells how the data might have come about. Each `ppl.sample` names one
random variable. The one with `obs=` is data; the other is *latent*. The plate says that the flips
are independent once the bias is known.
"""


def model(flips):
    bias = ppl.sample("bias", dist.Beta(2.0, 2.0))
    with ppl.plate("tosses", len(flips)):
        ppl.sample("flip", dist.Bernoulli(bias), obs=flips)


"""
Bayes' rule gives the *posterior*: p(bias | flips) = p(bias, flips) / p(flips). The model supplies
the numerator. The denominator, the *evidence*, is an integral over all latents, and is usually out
of reach. Here it is not: the posterior is Beta(2 + heads, 2 + tails), and dividing by it at any
one bias reveals the evidence.
"""

prior, posterior = dist.Beta(2.0, 2.0), dist.Beta(2.0 + 14, 2.0 + 6)


def log_joint(bias):
    return prior.log_prob(bias) + dist.Bernoulli(bias[..., None]).log_prob(flips).sum(-1)


log_evidence = log_joint(torch.tensor(0.5)) - posterior.log_prob(torch.tensor(0.5))
print(f"log evidence: {log_evidence:.3f}")

"""
## The guide

Variational inference swaps the integral for a search. We offer a family of distributions q, the
*guide*, and look for its member nearest to the posterior. A guide takes the model's arguments and
samples each latent under the same name. `ppl.param` declares the numbers to search over.
"""


def guide(flips):
    alpha = ppl.param("alpha", torch.tensor(2.0), constraint=constraints.positive)
    beta = ppl.param("beta", torch.tensor(2.0), constraint=constraints.positive)
    ppl.sample("bias", dist.Beta(alpha, beta))


"""
## The ELBO

How can we get near to a distribution that we do not know? Draw from q, and average
log p(bias, flips) - log q(bias). This is the *evidence lower bound*, and

    ELBO = log evidence - KL(q || posterior).

The Kullback-Leibler (KL) divergence is zero when the two agree and positive otherwise. The evidence
does not depend on q. So raising the ELBO moves q towards the posterior, even where we can compute
neither term. Here is the ELBO of the untrained guide in three ways. ppl reports a *loss*, which is
its negative, and calls each draw a *particle*.
"""

q = dist.Beta(2.0, 2.0)
draws = q.sample((100_000,))
elbo = Trace_ELBO(num_particles=100_000, vectorize_particles=True)
print(f"by hand:        {(log_joint(draws) - q.log_prob(draws)).mean():.2f}")
print(f"by Trace_ELBO:  {-elbo.loss(model, guide, flips):.2f}")
print(f"evidence - KL:  {log_evidence - dist.kl_divergence(q, posterior):.2f}")

"""
## Climbing it

*Stochastic* variational inference (SVI) needs only one draw for each step. It writes the draw as
a smooth function of the parameters and some fixed noise, so autograd can tell how the parameters
should move. The gradient is noisy but right on average, and a learning rate that shrinks (`lrd`)
averages the noise away. `svi.step(flips)` takes one step; `svi.run` compiles the step and takes
many.
"""

steps = 50_000
optimizer = ClippedAdam(lr=0.02, lrd=0.01 ** (1 / steps), clip_norm=100.0)
result = SVI(model, guide, optimizer, Trace_ELBO()).run(steps, flips, progress_bar=False)
fitted = dist.Beta(ppl.param("alpha").detach(), ppl.param("beta").detach())
print(f"fitted guide: Beta({fitted.concentration1:.1f}, {fitted.concentration0:.1f})")

_, (left, right) = plt.subplots(1, 2)
left.semilogx(torch.arange(1, steps + 1), result.losses, linewidth=0.5, label="loss at each step")
left.axhline(-log_evidence, color="black", linestyle=":", label="- log evidence")
left.set(xlabel="step", ylim=(10, 22))
left.legend()
grid = torch.linspace(0.001, 0.999, 200)
right.plot(grid, prior.log_prob(grid).exp(), color="grey", label="prior")
right.fill_between(grid, posterior.log_prob(grid).exp(), alpha=0.25, label="exact posterior")
right.plot(grid, fitted.log_prob(grid).exp(), label="fitted guide")
right.set(xlabel="bias", ylabel="density")
right.legend()
plt.savefig(picture)

"""
The loss does not just fall, it also goes quiet. When q is the posterior, log p - log q equals the
log evidence at *every* draw. Noise that stays in a settled loss is a sign that the family of the
guide does not contain the posterior.

## The check
"""

lesson.check("mean", fitted.mean, posterior.mean, 0.01)
lesson.check("standard deviation", fitted.stddev, posterior.stddev, 0.005)
lesson.check("ELBO and log evidence", -elbo.loss(model, guide, flips), log_evidence, 0.01)
