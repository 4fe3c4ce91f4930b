"""The record of one run of a program."""

import math
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor

from ppl import settings
from ppl.distributions.masking import masked_log_prob, masked_score_parts
from ppl.distributions.util import scale_and_mask
from ppl.distributions.validation import OutOfBounds, is_out_of_bounds
from ppl.poutine.observations import ONE_DTYPE, diagnose_data, is_dtype_error
from ppl.poutine.runtime import Message
from ppl.poutine.subsample_messenger import _Subsample
from ppl.util import user_stacklevel

__all__ = ["Trace"]

SiteFilter = Callable[[str, Message], bool]


def allow_all_sites(name: str, site: Message) -> bool:
    """The site filter that lets everything through."""
    return True


class Trace:
    """The sites of one run, in order in ``nodes``, and a directed graph over their names."""

    def __init__(self, graph_type: str = "flat") -> None:
        if graph_type not in ("flat", "dense"):
            raise ValueError(f"graph_type is 'flat' or 'dense', but got {graph_type!r}.")
        self.graph_type = graph_type
        self.nodes: OrderedDict[str, Message] = OrderedDict()
        self._children: dict[str, dict[str, None]] = {}  # Inner dicts are sets with an order.
        self._parents: dict[str, dict[str, None]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self.nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def edges(self) -> Iterator[tuple[str, str]]:
        """Pairs of a parent's name and its child's."""
        return ((name, child) for name, children in self._children.items() for child in children)

    def add_node(self, site_name: str, **kwargs: Any) -> None:
        """Adds a site with the given keys. Only a parameter may appear twice."""
        self._add_site(site_name, kwargs)

    def _add_site(self, name: str, site: Message) -> None:
        if name in self.nodes:
            kinds = self.nodes[name].get("type"), site.get("type")
            if kinds[0] != kinds[1]:
                raise RuntimeError(
                    f"The name {name!r} is already in the trace as a {kinds[0]} site, and now "
                    f"names a {kinds[1]} site. Rename one of them."
                )
            if kinds[0] != "param":
                raise RuntimeError(
                    f"Multiple {kinds[0]} sites named {name!r}. Each site and plate needs its own "
                    f"name: in a loop, add the index, as in f'{name}_{{i}}'."
                )
        self.nodes[name] = site

    def add_edge(self, site1: str, site2: str) -> None:
        """Makes ``site1`` a parent of ``site2``, adding either one if it is new."""
        self.nodes.setdefault(site1, {})
        self.nodes.setdefault(site2, {})
        self._children.setdefault(site1, {})[site2] = None
        self._parents.setdefault(site2, {})[site1] = None

    def remove_node(self, site_name: str) -> None:
        """Removes a site and its edges."""
        del self.nodes[site_name]
        for child in self._children.pop(site_name, ()):
            del self._parents[child][site_name]
        for parent in self._parents.pop(site_name, ()):
            del self._children[parent][site_name]

    def predecessors(self, site_name: str) -> set[str]:
        """The names of a site's parents."""
        return set(self._parents.get(site_name, ()))

    def successors(self, site_name: str) -> set[str]:
        """The names of a site's children."""
        return set(self._children.get(site_name, ()))

    def topological_sort(self, reverse: bool = False) -> list[str]:
        """The names with parents before children, or after them if ``reverse``."""
        sorter = TopologicalSorter({name: self._parents.get(name, ()) for name in self.nodes})
        return list(sorter.static_order())[:: -1 if reverse else 1]

    def copy(self) -> "Trace":
        """A trace with its own nodes and edges, but the same site dicts."""
        result = Trace(self.graph_type)
        result.nodes = self.nodes.copy()
        result._children = {name: others.copy() for name, others in self._children.items()}
        result._parents = {name: others.copy() for name, others in self._parents.items()}
        return result

    def _sample_sites(self) -> list[tuple[str, Message]]:
        return [(name, site) for name, site in self.nodes.items() if site.get("type") == "sample"]

    def iter_stochastic_nodes(self) -> Iterator[tuple[str, Message]]:
        """The name and site of each latent sample statement."""
        return ((name, site) for name, site in self._sample_sites() if not site["is_observed"])

    @property
    def observation_nodes(self) -> list[str]:
        """The names of the observed sites."""
        return [name for name, site in self._sample_sites() if site["is_observed"]]

    @property
    def param_nodes(self) -> list[str]:
        """The names of the parameters."""
        return [name for name, site in self.nodes.items() if site.get("type") == "param"]

    @property
    def stochastic_nodes(self) -> list[str]:
        """The names of the latent sites."""
        return [name for name, _ in self.iter_stochastic_nodes()]

    @property
    def reparameterized_nodes(self) -> list[str]:
        """The names of the latent sites whose draws carry gradients."""
        return [n for n, site in self.iter_stochastic_nodes() if _has_rsample(site)]

    @property
    def nonreparam_stochastic_nodes(self) -> list[str]:
        """The names of the latent sites whose draws carry no gradients."""
        return [n for n, site in self.iter_stochastic_nodes() if not _has_rsample(site)]

    def detach_(self) -> None:
        """Detaches the value of every sample site from its autograd graph."""
        for _, site in self._sample_sites():
            site["value"] = site["value"].detach()

    def log_prob_sum(self, site_filter: SiteFilter = allow_all_sites) -> Tensor | float:
        """The total scaled and masked log density. Each site's share is computed once."""
        total: Tensor | None = None
        for name, site in self._sample_sites():
            if site_filter(name, site):
                if "log_prob_sum" not in site:
                    site["log_prob_sum"] = self._score(name, site)["log_prob_sum"]
                total = site["log_prob_sum"] if total is None else total + site["log_prob_sum"]
        return 0.0 if total is None else total

    def compute_log_prob(self, site_filter: SiteFilter = allow_all_sites) -> None:
        """Stores ``unscaled_log_prob``, ``log_prob`` and ``log_prob_sum`` on each site, once.

        All three are masked, and the last two are scaled.
        """
        for name, site in self._sample_sites():
            if "log_prob" not in site and site_filter(name, site):
                site.update(self._score(name, site))

    def compute_score_parts(self) -> None:
        """Like :meth:`compute_log_prob`, and also stores each site's ``score_parts``."""
        for name, site in self._sample_sites():
            if "score_parts" not in site:
                site.update(self._score(name, site, with_parts=True))

    def _score(self, name: str, site: Message, with_parts: bool = False) -> dict[str, Any]:
        fn, value, scale, mask = site["fn"], site["value"], site["scale"], site["mask"]
        if isinstance(fn, _Subsample):
            scale, mask = 1.0, None
        # A user's own distribution may take further arguments; torch's take only sample_shape.
        is_torch = isinstance(fn, torch.distributions.Distribution)
        args, kwargs = ((), {}) if is_torch else (site["args"], site["kwargs"])
        # The density is already masked, but a tensor of scales may be padded as well.
        scale_mask = mask if isinstance(scale, Tensor) else None
        scores = {}
        with self.scoring(name):
            if with_parts:
                parts = masked_score_parts(fn, value, mask, *args, **kwargs)
                unscaled = parts.log_prob
                scores["score_parts"] = parts = parts.scale_and_mask(scale, scale_mask)
                log_prob = parts.log_prob
            else:
                unscaled = masked_log_prob(fn, value, mask, *args, **kwargs)
                log_prob = scale_and_mask(unscaled, scale, scale_mask)
        total = log_prob.sum() if log_prob.dim() else log_prob
        if settings.validation_enabled() and not total < math.inf:
            if problem := diagnose_data(site):
                raise ValueError(problem)
            found = "NaN" if total.isnan() else "+inf"
            warnings.warn(
                f"Encountered {found}: log_prob_sum at site {name!r}", stacklevel=user_stacklevel()
            )
        return scores | {"unscaled_log_prob": unscaled, "log_prob": log_prob, "log_prob_sum": total}

    def scoring(self, name: str) -> AbstractContextManager[None]:
        """A context in which an error from a density is raised again as that of site ``name``."""
        return _Scoring(self, name)

    def format_shapes(self, title: str = "Trace Shapes:", last_site: str | None = None) -> str:
        """A table of each site's shapes, as ``batch | event``, up to and with ``last_site``."""
        if not self.nodes:
            return title
        params: list[_Row] = []
        samples: list[_Row] = []
        for name, site in self.nodes.items():
            shape = tuple(getattr(site.get("value"), "shape", ()))
            if site.get("type") == "param":
                params.append((name, shape, None))
            elif site.get("type") == "sample":
                event = tuple(getattr(site["fn"], "event_shape", ()))
                split = max(len(shape) - len(event), 0)
                samples.append((f"{name} dist", getattr(site["fn"], "batch_shape", ()), event))
                samples.append(("value", shape[:split], shape[split:]))
                if "log_prob" in site:
                    samples.append(("log_prob", getattr(site["log_prob"], "shape", ()), ()))
            if name == last_site:
                break
        headings: list[_Row] = [(x, (), None) for x in (title, "Param Sites:", "Sample Sites:")]
        return _tabulate([*headings[:2], *params, headings[2], *samples])


_Row = tuple[str, tuple[int, ...], tuple[int, ...] | None]


def _tabulate(rows: list[_Row]) -> str:
    """Aligns labels and batch shapes to the right, and event shapes to the left."""
    left = max(len(batch) for _, batch, _ in rows)
    cells = [
        [label, *[""] * (left - len(batch)), *map(str, batch)]
        + ([] if event is None else ["|", *map(str, event)])
        for label, batch, event in rows
    ]
    count = max(map(len, cells))
    cells = [row + [""] * (count - len(row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(" ".join(map(str.rjust, row, widths)).rstrip() for row in cells)


def _has_rsample(site: Message) -> bool:
    return getattr(site["fn"], "has_rsample", False)


class _Scoring:
    def __init__(self, trace: Trace, name: str) -> None:
        self.trace, self.name = trace, name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, ValueError | RuntimeError):
            return
        site = self.trace.nodes[self.name]
        invalid = OutOfBounds if is_out_of_bounds(error) else ValueError
        if problem := diagnose_data(site):
            raise invalid(problem) from None  # Torch's own message prints all the data.
        if type(error) is not RuntimeError and not isinstance(error, ValueError):
            error.add_note(f"This happened while scoring site {self.name!r}.")
            return  # Callers catch a failed factorisation, say, by its own type.
        hint = ""
        if is_dtype_error(error):
            hint = f"\nIts value has dtype {getattr(site['value'], 'dtype', None)}. {ONE_DTYPE}"
        raise (invalid if isinstance(error, ValueError) else RuntimeError)(
            f"Error while computing log_prob at site {self.name!r}:\n{error}{hint}\n"
            f"{self.trace.format_shapes(last_site=self.name)}"
        ) from error
