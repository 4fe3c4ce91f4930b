"""NUTS from a variational fit: in its coordinates, from its draws, and within a budget."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl.common.progress import Bar
from ppl.infer.density.surface import Array
from ppl.infer.mcmc import checks, util
from ppl.infer.mcmc.chain import Chain, Tuning, draw_key
from ppl.infer.mcmc.native.state import Stat
from ppl.infer.mcmc.runs import stats_by_name
from ppl.infer.mcmc.threads import SideBySide
from ppl.workflow.approximation import Approximation
from ppl.workflow.chains import metric_of

CHAINS = 4
_WARMUP, _FIRST_WINDOW, _DRAWS, _BLOCK = 500, 80, 1000, 100
_MAX_DOUBLINGS, _MAX_ENTRIES = 4, 60_000_000
_WANTED_ESS = 1000
_TARGETS = (0.85, 0.98)  # The mean acceptance, at the first try and after divergences.
_ENTRIES_CHECKED = 100  # Of each site.
_MIN_SWITCHES = 200
#: The share of transitions that may diverge. So few cannot hide much of the posterior.
MAX_DIVERGENT = 0.001


class Run(NamedTuple):
    """The draws that are kept, shaped ``(chains, draws, ...)``, and what is wrong with them."""

    samples: dict[str, Tensor]
    stats: dict[str, Tensor]
    positions: Array  # One in each row.
    divergent: float  # As a share of all transitions, kept or not.
    ess: float
    problems: list[str]  # Of mixing.
    is_weighed: bool = False  # Whether the modes have the variational fit's weights.


class OverBudget(Exception):
    """NUTS would take about ``seconds``."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


def estimate(fitted: Approximation, step_size: float | None) -> float:
    """The nominal seconds of a first run. A trajectory crosses some 4 sds of the posterior."""
    assert fitted.density is not None
    leaps = 50 if step_size is None else min(max(4 / step_size, 5), 250)
    chains = CHAINS * len(fitted.mixture.states if fitted.mixture else [0])
    return chains * (_WARMUP + _DRAWS) * leaps * fitted.density.native_seconds


def sample(
    fitted: Approximation, budget: float, must: bool, kept: int, length: int, shows: bool
) -> Run:
    """Keeps ``kept`` draws of chains that are ``length`` times as long as usual, or longer.

    Unless it ``must`` finish, it gives up once it is clear that the budget will not do.
    """
    assert fitted.density is not None
    best, left = None, budget
    for target in _TARGETS:
        with Bar(None, shows, "NUTS") as bar:
            group = _Group(fitted, target, length, bar)
            try:
                run = group.run(left, must and best is None, kept, target == _TARGETS[-1])
            except OverBudget:
                if best is None:
                    raise
                break
        if (
            best is None
            or (bool(run.problems), run.divergent) < (bool(best.problems), best.divergent)
            or best.divergent > MAX_DIVERGENT >= run.divergent
        ):
            best = run
        left -= group.seconds
        if run.divergent <= MAX_DIVERGENT or left < 2 * group.seconds:
            break
    assert best is not None
    return best


class _Group:
    """Four chains for each of the fit's modes."""

    def __init__(self, fitted: Approximation, target: float, length: int, bar: Bar) -> None:
        assert fitted.density is not None
        self._fitted, self._density, self._bar = fitted, fitted.density, bar
        clouds, size = fitted.clouds(2000), fitted.density.space.size
        room = max(_MAX_ENTRIES // (CHAINS * len(clouds) * size), 250)
        self._first = min(_DRAWS * length, room)
        self._longest = min(self._first << _MAX_DOUBLINGS, room)
        self._chains = []
        for cloud in clouds:
            cloud = cloud[(np.abs(cloud) < 1e150).all(1)]
            # The likeliest few of many draws are sure to be in the bulk, and still far apart.
            starts = cloud[np.argsort(-self._density.at(cloud[: 4 * CHAINS])[0])[:CHAINS]]
            tuning = Tuning(
                step_size=size**-0.25,
                adapt_step_size=True,
                adapt_metric=True,
                target=target,
                finds_correlations=True,
                max_depth=10,
                metric=metric_of(cloud, least_stretch=1.5),
                first_window=_FIRST_WINDOW,
            )
            self._chains += [Chain(tuning, draw_key(), x, _WARMUP, self._longest) for x in starts]
        self._runner = SideBySide(self._chains, self._density.target)

    def _cost(self, start: int, stop: int) -> float:
        gradients = sum(chain.stats[start:stop, Stat.n_steps].sum() for chain in self._chains)
        return gradients * self._density.native_seconds

    @property
    def seconds(self) -> float:
        return self._cost(0, self._chains[0].done)

    def _advance(self, until: int) -> None:
        self._runner.advance(
            until, lambda: self._bar.show(sum(x.done for x in self._chains), "NUTS")
        )

    def run(self, budget: float, must: bool, kept: int, is_last: bool) -> Run:
        """Doubles the chains' length until they have mixed well, or the budget is spent."""
        total = _WARMUP + self._first
        for done in () if must else (_BLOCK // 5, *range(_BLOCK, total, _BLOCK)):
            self._advance(done)
            # The metric may yet improve, so only a hopeless pace ends warm-up.
            recent = min(done // 2, _BLOCK)
            needed = self.seconds + self._cost(done - recent, done) * (total - done) / recent
            if self.seconds > 1.5 * budget or needed > budget * (2 if done > _WARMUP else 6):
                raise OverBudget(needed)
        count = self._first
        while True:
            self._advance(_WARMUP + count)
            run = self._result(kept)
            is_done = not run.problems and run.ess >= min(_WANTED_ESS, kept / 3)
            is_rough = run.divergent > MAX_DIVERGENT and not is_last and 3 * self.seconds < budget
            is_spent = self.seconds + self._cost(_WARMUP, _WARMUP + count) > budget
            if is_done or is_rough or is_spent or 2 * count > self._longest:
                return run
            count *= 2

    def _result(self, kept: int) -> Run:
        positions = np.concatenate([chain.draws for chain in self._chains])
        stats = np.concatenate([chain.kept_stats for chain in self._chains])
        mixture, rows = self._fitted.mixture, np.arange(len(positions))
        pools = [rows]
        if mixture is not None:
            regions = mixture.regions(positions)
            if np.count_nonzero(np.diff(regions)) < _MIN_SWITCHES:  # Too few to weigh the modes.
                pools = [rows[regions == number] for number in range(len(mixture.states))]
        shares = (
            mixture.shares(kept)
            if mixture and pools[1:]
            else [min(kept, len(rows)) // CHAINS * CHAINS]
        )
        pairs = [(pool, n) for pool, n in zip(pools, shares, strict=True) if n and len(pool) >= 100]
        chosen = np.concatenate([_spaced(pool, share) for pool, share in pairs])
        if pools[1:]:
            chosen = chosen[torch.randperm(len(chosen), device="cpu").numpy()]
            chosen = chosen[: len(chosen) // CHAINS * CHAINS]
        samples = self._sites(positions[chosen])
        judged = [
            self._sites(positions[_spaced(pool, min(kept, len(pool)) // CHAINS * CHAINS)])
            if pools[1:]
            else samples
            for pool, _ in pairs
        ]
        sizes, problems = zip(*map(self._judge, judged), strict=True)
        found = [problem for part in problems for problem in part][:2]
        if len(pairs) < np.count_nonzero(shares):
            found.append("The chains have left one of the modes, and do not return to it.")
        by_chain = {
            n: x.unflatten(0, (CHAINS, -1)) for n, x in stats_by_name(stats[chosen]).items()
        }
        divergent = float(stats[:, Stat.diverging].mean())
        return Run(
            samples, by_chain, positions[chosen], divergent, min(sizes), found, bool(pools[1:])
        )

    def _sites(self, positions: Array) -> dict[str, Tensor]:
        sites = self._density.sites_at(positions)
        return {name: x.unflatten(0, (CHAINS, -1)) for name, x in sites.items()}

    def _judge(self, samples: dict[str, Tensor]) -> tuple[float, list[str]]:
        """The least ESS, and the faults. Some entries of a long site stand for the rest."""
        diagnostics = dict(_diagnose(samples))
        sizes = torch.cat(
            [x["n_eff"].minimum(x["ess_tail"]).flatten() for x in diagnostics.values()]
        )
        ess = float(sizes.nan_to_num(math.inf).min())
        return ess, list(checks.mixing_problems(samples, diagnostics, advises=False))


def _diagnose(samples: dict[str, Tensor]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for name, draws in samples.items():
        shape, every = (
            draws.shape[2:],
            slice(None, None, 1 + draws[0, 0].numel() // _ENTRIES_CHECKED),
        )
        if shape.numel():
            found = util.diagnostics({name: draws.reshape(*draws.shape[:2], -1)[..., every]})[name]
            for key, values in found.items():
                found[key] = values.new_full(shape, math.nan)
                found[key].view(-1)[every] = values
            yield name, found


def _spaced(rows: Array, count: int) -> Array:
    return rows[np.arange(count) * len(rows) // count]
