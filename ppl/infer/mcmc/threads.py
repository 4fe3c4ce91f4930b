"""Advances several chains on one target, in short rounds and on as many cores as there are."""

import contextvars
import os
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ppl.compiler import Report
from ppl.infer.density.target import Evaluator, Target
from ppl.infer.mcmc.chain import Chain

_ROUND_SECONDS = 0.1


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _rounds_alone(report: Report) -> int:
    """A short run is over before further threads could have their own programs."""
    return 1 + int(report.compile_seconds / 2 / _ROUND_SECONDS)


class SideBySide:
    """The clock only shares out the work: a chain's draws do not depend on how that is cut."""

    def __init__(self, chains: Sequence[Chain], target: Target) -> None:
        self._chains, self._target = chains, target
        self._threads = min(len(chains), _cores()) if target.report.compiled else 1
        self._rounds_alone = _rounds_alone(target.report)

    def advance(self, until: int, after_round: Callable[[], None]) -> None:
        """Takes each chain to that many transitions. A stop leaves each with its share."""
        with ThreadPoolExecutor(self._threads) as pool:
            while active := [chain for chain in self._chains if chain.done < until]:
                if self._rounds_alone > 0 or min(self._threads, len(active)) == 1:
                    for chain in active:
                        seconds = _ROUND_SECONDS / len(active)
                        chain.advance(self._target.evaluators[0], seconds, until)
                else:
                    self._round_in_threads(pool, active, until)
                self._rounds_alone -= 1
                after_round()

    def _round_in_threads(self, pool: ThreadPoolExecutor, active: list[Chain], until: int) -> None:
        threads = min(self._threads, len(active))
        self._target.spread(threads)
        idle: queue.SimpleQueue[Evaluator] = queue.SimpleQueue()
        for evaluator in self._target.evaluators:
            idle.put(evaluator)

        def advance(chain: Chain) -> None:
            evaluator = idle.get()
            try:
                chain.advance(evaluator, _ROUND_SECONDS, until)
            finally:
                idle.put(evaluator)

        # Chains that lag get a thread first, and the rest wait for the next round.
        chosen = sorted(active, key=lambda chain: chain.done)[:threads]
        # A copy of the context carries a private parameter store into the thread.
        for job in [pool.submit(contextvars.copy_context().run, advance, x) for x in chosen]:
            job.result()
