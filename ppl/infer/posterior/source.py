"""The state behind a posterior: its model, parameters and draws, and perhaps its data."""

import inspect
import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ppl.common.messages import did_you_mean, listing
from ppl.infer.posterior.arguments import fingerprints
from ppl.infer.posterior.storage import PosteriorRecord
from ppl.infer.posterior.structure import (
    Model,
    Structure,
    WholePlates,
    trace_at,
    value_sites,
    with_discrete_posterior,
)
from ppl.infer.posterior.workspace import Workspace
from ppl.infer.tracing.draws import Values, map_draws
from ppl.poutine.messenger import unwrap
from ppl.util import user_stacklevel

_DRAWS_KEPT, _DRAWS_OF_LARGE_SITES = 4000, 500
_ENTRIES_KEPT = 20_000_000


class Source:
    """It serves the draws in its record. A subclass that can make more defines ``_fresh``."""

    record: PosteriorRecord

    def __init__(self, model: Model, workspace: Workspace) -> None:
        self.model, self.workspace = model, workspace
        #: The training arguments and keywords, which a file does not hold.
        self.data: tuple[tuple, dict[str, Any]] | None = None
        self.note_module("model", model)

    def __getstate__(self) -> dict[str, Any]:
        self.draws()  # So that a copy has the same.
        return dict(vars(self))

    def note_module(self, role: str, program: Model) -> None:
        owner = getattr(unwrap(program), "__self__", unwrap(program))
        if isinstance(owner, nn.Module):
            self.workspace.modules[role] = owner

    def arguments(self, args: tuple, kwargs: dict[str, Any], method: str) -> tuple[tuple, dict]:
        """The given arguments, or else the training data."""
        if args or kwargs:
            return args, kwargs
        if self.data is not None:
            return self.data
        try:
            self._signature().bind()
        except TypeError:
            raise TypeError(
                f"A loaded fit holds no data. Pass the model's arguments to fit.{method}(...)."
            ) from None
        return args, kwargs

    def options(self, args: tuple, kwargs: dict[str, Any], **defaults: Any) -> list[Any]:
        """Takes these options out of ``kwargs``, but for those that are meant for the model."""
        try:
            bound = self._signature().bind(*args, **kwargs)
        except (TypeError, ValueError):
            taken = set()
        else:
            taken = {*bound.signature.parameters, *(self.data[1] if self.data else ())}
        return [x if name in taken else kwargs.pop(name, x) for name, x in defaults.items()]

    def _signature(self) -> inspect.Signature:
        return inspect.signature(getattr(unwrap(self.model), "forward", unwrap(self.model)))

    def holds(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Whether these are the very arguments that :meth:`arguments` gives for none."""
        return self.data is not None and args is self.data[0] and kwargs is self.data[1]

    def check_same_data(self, args: tuple, kwargs: dict[str, Any], action: str) -> None:
        """For uses that lay the draws over these arguments by position."""
        if not self.holds(args, kwargs):
            first = {name: values[0] for name, values in self.draws().items()}
            with self.workspace.active(self.record.seed), torch.no_grad():
                trace = trace_at(WholePlates()(self.model), first, args, kwargs)
            self.record.structure.check_same_latents(Structure.of(trace), action)
        if not set(fingerprints(args, kwargs)) <= set(self.record.fingerprints):
            warnings.warn(
                "These arguments differ from the training data, but their plates are taken to hold "
                "the same rows in the same order. For other rows, use fit.predict().",
                stacklevel=user_stacklevel(),
            )

    def adopt_draws(self, draws: Mapping[str, Tensor], count: int) -> None:
        """Takes ``count`` draws of some latents, and has the model supply the other sites."""
        record = self.record
        with self.workspace.active(record.seed):
            names = record.structure.compact("latent", "discrete")
            record.draws = self._completed(dict(draws), names, count)

    def adopt_chains(self, samples: Mapping[str, Tensor], stats: Mapping[str, Tensor]) -> None:
        """Takes MCMC's draws of the continuous latents, shaped ``(chains, draws, ...)``."""
        chains, length = next(iter(samples.values())).shape[:2]
        self.adopt_draws({name: x.flatten(0, 1) for name, x in samples.items()}, chains * length)
        self.record.num_chains, self.record.sample_stats = chains, dict(stats)

    def affordable_draws(self) -> int:
        """How many independent draws to keep. They are exported as four chains."""
        structure = self.record.structure
        names = structure.compact("latent", "discrete")
        size = sum(math.prod(structure.sites[name].shape) for name in names)
        return min(max(_ENTRIES_KEPT // max(size, 1), 200), _DRAWS_KEPT) // 4 * 4

    def draws(self) -> dict[str, Tensor]:
        """The one set of draws behind summaries, predictions, pictures and files."""
        record = self.record
        if record.draws is None:
            with self.workspace.active(record.seed):
                names = record.structure.compact("latent", "discrete")
                record.draws = self._fresh(self.affordable_draws(), names)
        assert record.draws is not None
        return record.draws

    def sample(self, count: int, names: Collection[str] | None = None) -> dict[str, Tensor]:
        """The first ``count`` of one endless sequence of draws; by default, of all sites.

        The kept draws come first. New ones follow if they can be made, and else the same again.
        """
        record, draws = self.record, self.draws()
        large = [name for name in self._large_sites() if names is None or name in names]
        wanted = [name for name in draws if names is None or large or name in names]
        kept = len(next(iter(draws.values()), range(count)))
        rows = torch.arange(kept, device="cpu")
        if record.num_chains:  # Any first few must come from all over the chains.
            shuffler = torch.Generator().manual_seed(record.seed)
            rows = torch.randperm(kept, generator=shuffler, device="cpu")
        blocks = [{name: draws[name][rows[:count]] for name in wanted}]
        for start in range(kept, count, kept):
            with self.workspace.active(record.seed + start):
                block = None if record.num_chains else self._fresh(kept, list(draws))
            blocks.append({name: (block or blocks[0])[name][: count - start] for name in wanted})
        found = (
            blocks[0]
            if len(blocks) == 1
            else {n: torch.cat([x[n] for x in blocks]) for n in wanted}
        )
        if large:
            with self.workspace.active(record.seed):
                found = self._completed(found, wanted + large, count)
        return {n: found[n] for n in record.structure.sites if n in found and n in (names or found)}

    def draws_of(self, sites: Collection[str]) -> dict[str, Tensor]:
        """The draws of these sites; one that is too large to keep is drawn for the occasion."""
        names, draws = [sites] if isinstance(sites, str) else list(sites), self.draws()
        if large := [name for name in self._large_sites() if name in names]:
            draws = draws | self.sample(_DRAWS_OF_LARGE_SITES, large)
        if unknown := [name for name in names if name not in draws]:
            raise ValueError(
                f"The fit has no site {unknown[0]!r}.{did_you_mean(unknown[0], draws)} Choose from "
                f"{listing(map(repr, draws), 30)}."
            )
        return {name: draws[name] for name in names}

    def _large_sites(self) -> list[str]:
        structure = self.record.structure
        compact = set(structure.compact())
        return [n for n in structure.names("deterministic") if self.data and n not in compact]

    def _fresh(self, count: int, names: list[str]) -> Values | None:
        """New independent draws, or None if there is no way to make any."""
        return None

    def _completed(self, draws: Values, names: list[str], count: int) -> Values:
        """The named sites. A run on the training data supplies those that ``draws`` lacks."""
        missing = [name for name in names if name not in draws]
        if missing:
            draws = draws | map_draws(
                lambda x: self._sites_at(x, missing), draws, count, label="drawing"
            )
        return {name: draws[name] for name in names}

    def _sites_at(self, draw: Values, names: list[str]) -> Values:
        assert self.data is not None
        model = WholePlates()(self.model)
        if any(name not in draw for name in self.record.structure.names("discrete")):
            model = with_discrete_posterior(model, draw)
        sites = value_sites(trace_at(model, draw, *self.data))
        return {name: sites[name]["value"] for name in names}
