"""Seeded random plated models, against a sum over every joint assignment of every copy."""

import itertools
import math
import random
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import TraceEnum_ELBO, infer_discrete
from ppl.infer.enumeration.marginalize import log_joint, trace_log_joint
from ppl.ops.indexing import Vindex

DIMS = {"a": -1, "b": -2, "c": -1}
NESTS = ["", "", "a", "a", "ab", "c"]


def shape_of(nest):
    return (2 if "b" in nest else 1, 2 if nest else 1)


def in_plates(nest, plates):
    stack = ExitStack()
    for name in nest:
        stack.enter_context(plates[name])
    return stack


@dataclass
class Site:
    name: str
    nest: str
    size: int
    parents: list
    guide_parents: list | None = None  # None unless the guide has the site.
    strategy: str = "parallel"
    data: torch.Tensor | None = None
    mask: torch.Tensor | None = None


class RandomProgram:
    def __init__(self, seed, guided, sequential):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.latents, self.observed, self.logits = [], [], {}
        self.scale = rng.choice([1.0, 2.5])
        states = 1
        for index in range(rng.randint(2, 6)):
            nest, size = rng.choice(NESTS), rng.choice([2, 2, 3])
            if (states := states * size ** math.prod(shape_of(nest))) > 30_000 and index:
                break
            site = Site(f"z{index}", nest, size, self.choose(rng, self.latents, nest))
            self.latents.append(site)
        # The model may sum out a site only if the guide enumerates none in a deeper plate.
        for site in self.latents:
            outer = guided == "outer" and (not site.nest or (site.nest == "a" and seed % 2))
            if guided == "all" or outer:
                earlier = [other for other in self.latents if other.guide_parents is not None]
                site.guide_parents = self.choose(rng, earlier, site.nest)
                self.table("q", site, site.guide_parents)
            self.table("p", site, site.parents)
        for site in rng.sample(self.latents, min(sequential, len(self.latents))):
            site.strategy = "sequential"
        for index in range(3):
            nest = rng.choice(self.latents).nest
            site = Site(f"x{index}", nest, 3, self.choose(rng, self.latents, nest))
            site.data = torch.randint(3, shape_of(nest))
            site.mask = torch.rand(shape_of(nest)) < 0.8
            self.table("p", site, site.parents)
            self.observed.append(site)

    def choose(self, rng, candidates, nest):
        allowed = [site for site in candidates if set(site.nest) <= set(nest)]
        return rng.sample(allowed, min(len(allowed), rng.choice([1, 2, 2])))

    def table(self, side, site, parents):
        shape = (*shape_of(site.nest), *(parent.size for parent in parents), site.size)
        self.logits[side, site.name] = torch.randn(shape, dtype=torch.float64, requires_grad=True)

    def law(self, side, site, parents, values):
        keys = [values[parent.name] for parent in parents]
        table = self.logits[side, site.name]
        if not any(key.dim() for key in keys):
            return dist.Categorical(logits=table[:, :, *keys])
        return dist.Categorical(logits=Vindex(table)[..., *keys, :])

    def run(self, side, sites):
        plates = {name: ppl.plate(name, 2, dim=dim) for name, dim in DIMS.items()}
        values = {}
        for site in sites:
            parents = site.parents if side == "p" else site.guide_parents
            fn = self.law(side, site, parents, values)
            with in_plates(site.nest, plates), poutine.scale(scale=self.scale):
                if site.data is None:
                    infer = {"enumerate": site.strategy}
                    values[site.name] = ppl.sample(site.name, fn, infer=infer)
                else:
                    with poutine.mask(mask=site.mask):
                        ppl.sample(site.name, fn, obs=site.data.where(site.mask, -1))
        return values

    def model(self):
        return self.run("p", self.latents + self.observed)

    def guide(self):
        self.run("q", [site for site in self.latents if site.guide_parents is not None])

    def brute_force(self):
        """Returns all assignments, guide sites first, with log p and log q of each."""
        order = sorted(self.latents, key=lambda site: site.guide_parents is None)
        copies = [math.prod(shape_of(site.nest)) for site in order]
        ranges = [
            torch.arange(s.size) for s, n in zip(order, copies, strict=True) for _ in range(n)
        ]
        grid = torch.cartesian_prod(*ranges).reshape(-1, len(ranges)).split(copies, dim=1)
        values = {
            site.name: part.reshape(-1, *shape_of(site.nest))
            for site, part in zip(order, grid, strict=True)
        }

        def score(side, site, parents):
            total = torch.zeros(len(grid[0]), dtype=torch.float64)
            for row, column in itertools.product(*map(range, shape_of(site.nest))):
                keys = [values[x.name].expand(-1, 2, 2)[:, row, column] for x in parents]
                if site.data is None:
                    keys.append(values[site.name][:, row, column])
                elif site.mask[row, column]:
                    keys.append(site.data[row, column])
                else:
                    continue
                total = total + self.logits[side, site.name][row, column].log_softmax(-1)[*keys]
            return total

        log_p = sum(score("p", site, site.parents) for site in self.latents + self.observed)
        guided = [site for site in order if site.guide_parents is not None]
        log_q = sum((score("q", x, x.guide_parents) for x in guided), torch.zeros_like(log_p))
        rows = math.prod(site.size ** math.prod(shape_of(site.nest)) for site in guided)
        return values, log_p.reshape(rows, -1), log_q.reshape(rows, -1)[:, 0]


@pytest.mark.parametrize("sequential", [0, 2])
@pytest.mark.parametrize("guided", ["none", "outer", "all"])
@pytest.mark.parametrize("seed", range(10))
def test_loss_and_gradient(seed, guided, sequential):
    program = RandomProgram(seed, guided, sequential)
    _, log_p, log_q = program.brute_force()
    expected = -program.scale * (log_q.exp() * (log_p.logsumexp(1) - log_q)).sum()
    elbo = TraceEnum_ELBO(num_particles=1 + seed % 2, max_plate_nesting=2, vectorize_particles=True)
    actual = elbo.differentiable_loss(program.model, program.guide)
    assert_close(actual, expected)
    leaves = list(program.logits.values())
    gradients = (torch.autograd.grad(x, leaves, materialize_grads=True) for x in (actual, expected))
    assert_close(*gradients)


@pytest.mark.parametrize("sequential", [0, 2])
@pytest.mark.parametrize("seed", range(12))
def test_marginals_map_and_log_joint(seed, sequential):
    program = RandomProgram(seed, "none", sequential)
    values, (log_p,), _ = program.brute_force()

    marginals = TraceEnum_ELBO(max_plate_nesting=2).compute_marginals(program.model, program.guide)
    best = infer_discrete(program.model, first_available_dim=-3, temperature=0)()
    assert list(marginals) == [site.name for site in program.latents]
    for site in program.latents:
        one_hot = torch.nn.functional.one_hot(values[site.name], site.size).double()
        expected = torch.tensordot(log_p.softmax(0), one_hot, 1)
        assert_close(marginals[site.name].probs.expand_as(expected), expected)
        assert_close(best[site.name].expand(shape_of(site.nest)), values[site.name][log_p.argmax()])

    evidence = program.scale * log_p.logsumexp(0)
    assert_close(log_joint(program.model, 2), evidence)
    if not sequential:
        trace = poutine.trace(poutine.enum(program.model, -3)).get_trace()
        assert_close(trace_log_joint(trace, 2), evidence)


@pytest.mark.parametrize("sequential", [0, 2])
@pytest.mark.parametrize("seed", range(3))
def test_posterior_draws_have_the_joint_law(seed, sequential):
    program, count = RandomProgram(seed, "none", sequential), 4000
    values, (log_p,), _ = program.brute_force()
    with ppl.plate("draws", count, dim=-3):
        draws = infer_discrete(program.model, first_available_dim=-4)()
    for first, second in itertools.combinations_with_replacement(program.latents, 2):

        def both_zero(x, first=first, second=second):
            return ((x[first.name][:, 0, 0] == 0) & (x[second.name][:, -1, -1] == 0)).double()

        expected = log_p.detach().softmax(0) @ both_zero(values)
        assert both_zero(draws).mean() == pytest.approx(expected.item(), abs=0.035)
