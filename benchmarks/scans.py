"""The four loop models of structured.py, written with ppl.scan."""

import structured_data as data
import torch
from workloads import Job, autoguide, dist, ppl, tensors


def garch():
    def model(y):
        mean = ppl.sample("mean", dist.Normal(0.0, 1.0))
        floor = ppl.sample("floor", dist.HalfNormal(1.0))
        persistence = ppl.sample("persistence", dist.Beta(5.0, 2.0))
        share = ppl.sample("share", dist.Beta(2.0, 5.0))
        alpha, beta = persistence * share, persistence * (1 - share)

        def step(variance, value):
            return floor + alpha * (value - mean) ** 2 + beta * variance, variance

        scale = ppl.scan(step, 1.0, y)[1].sqrt()
        with ppl.plate("time", len(y)):
            ppl.sample("y", dist.Normal(mean, scale), obs=y)

    return Job(model, autoguide.AutoNormal(model), tensors(data.returns()))


def state_space():
    def model(y):
        decay = ppl.sample("decay", dist.Beta(2.0, 2.0))
        pull = ppl.sample("pull", dist.Normal(0.0, 1.0))
        drift = ppl.sample("drift", dist.HalfNormal(1.0))
        noise = ppl.sample("noise", dist.HalfNormal(1.0))

        def step(z, value):
            z = ppl.sample("z", dist.Normal(decay * z + pull * torch.sin(z), drift))
            ppl.sample("y", dist.Normal(z, noise), obs=value)
            return z, None

        ppl.scan(step, 0.0, y)

    return Job(model, autoguide.AutoNormal(model), tensors(data.noisy_path()))


def hmm():
    def model(y):
        with ppl.plate("states", 8):
            moves = ppl.sample("moves", dist.Dirichlet(1 + 4 * torch.eye(8)))
            loc = ppl.sample("loc", dist.Normal(0.0, 3.0))
        noise = ppl.sample("noise", dist.LogNormal(0.0, 1.0))

        def step(z, values):
            z = ppl.sample("z", dist.Categorical(moves[z]), infer={"enumerate": "parallel"})
            ppl.sample("y", dist.Normal(loc[z], noise), obs=values)
            return z, None

        with ppl.plate("sequences", len(y)):
            ppl.scan(step, 0, y.T)

    guide = autoguide.AutoNormal(ppl.poutine.block(model, expose=["moves", "loc", "noise"]))
    return Job(model, guide, tensors(data.regimes()), "TraceEnum_ELBO", {"max_plate_nesting": 2})


def ode():
    def slope(z, rates):
        prey, predators = z[0], z[1]
        return torch.stack(
            [(rates[0] - rates[1] * predators) * prey, (rates[2] * prey - rates[3]) * predators]
        )

    def model(y):
        rates = ppl.sample("rates", dist.LogNormal(0.0, 0.3).expand([4]).to_event(1))
        start = ppl.sample("start", dist.LogNormal(0.0, 0.5).expand([2]).to_event(1))
        noise = ppl.sample("noise", dist.LogNormal(-1.0, 0.5).expand([2]).to_event(1))
        dt = data.ODE_DT

        def step(z, _):
            k1 = slope(z, rates)
            k2 = slope(z + dt / 2 * k1, rates)
            k3 = slope(z + dt / 2 * k2, rates)
            k4 = slope(z + dt * k3, rates)
            z = z + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return z, z

        seen = ppl.scan(step, start, None, data.ODE_STEPS)[1][data.ODE_EVERY - 1 :: data.ODE_EVERY]
        with ppl.plate("time", len(y)):
            ppl.sample("y", dist.LogNormal(seen.log(), noise).to_event(1), obs=y)

    return Job(model, autoguide.AutoMultivariateNormal(model), tensors(data.populations()))


WORKLOADS = {make.__name__: make for make in (garch, state_space, hmm, ode)}
