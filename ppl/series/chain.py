"""Sums out a scan's enumerated sites where they form a Markov chain.

Enumeration has given each such site all its values along a dim. The carry gets them again along a
further *lag* dim, for the step before. The forward algorithm then leaves the log density of each
step given the earlier ones, and one site takes that as its own.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ppl.compiler.run.recurrence import Nest, recur
from ppl.distributions.masking import masked_log_prob
from ppl.distributions.numerics import safe_logsumexp
from ppl.distributions.score_parts import scale_and_mask
from ppl.distributions.shapes import broadcast_shape
from ppl.distributions.steps import Scored
from ppl.poutine.enum_messenger import CHAIN, LAYOUT, place_on_dim, support_of
from ppl.poutine.runtime import Message


def find(scan: Any) -> "Chain | None":
    """The chain of a scan whose sites have been announced, if enumerated values reach its carry."""
    marked = {}
    for name, site in scan.sites.items():
        infer = site["infer"]
        if LAYOUT in infer and infer.get("enumerate") and not site["is_observed"]:
            if infer["enumerate"] != "parallel" or infer.get("num_samples"):
                raise NotImplementedError(
                    f"Site {name!r} is in a scan, which enumerates only in full and in parallel."
                )
            if infer[LAYOUT].own_dim is not None:
                marked[name] = site
    chain = Chain(scan, marked) if marked else None
    return chain if chain and any(chain.is_lagged) else None


def _ranks(carry: Any) -> list[int]:
    return [x.dim() for x in Nest(carry).tensors]


def _plates(site: Message) -> set[int]:
    return {frame.dim for frame in site["cond_indep_stack"] if frame.vectorized}


class Chain:
    """The joint state of the enumerated sites in each step."""

    def __init__(self, scan: Any, sites: dict[str, Message]) -> None:
        self._scan, self._sites, self._time = scan, sites, scan.time
        self._dims = [site["infer"][LAYOUT].own_dim for site in sites.values()]
        self._rank = max(
            -dim
            for x in scan.sites.values()
            if LAYOUT in x["infer"]
            for dim in x["infer"][LAYOUT].visible
        )
        self._supports = {name: support_of(site) for name, site in sites.items()}
        self._sizes = [len(values) for values in self._supports.values()]
        self._lags = list(range(-self._rank - len(sites), -self._rank))
        self.lagged_rows = dict(scan.rows)
        for (name, values), dim in zip(self._supports.items(), self._lags, strict=True):
            self.lagged_rows[name] = {
                "value": self._time.split(place_on_dim(values, dim), values.dim() - 1)
            }
        own, lagged = (
            _ranks(scan.explore(scan.init, rows).carry) for rows in (scan.rows, self.lagged_rows)
        )
        #: For each tensor in the carry, whether it holds enumerated values.
        self.is_lagged = [a != b for a, b in zip(own, lagged, strict=True)]

    def check(self, before: Any) -> None:
        nest = Nest(before)
        start = nest.holding([x[0] for x in nest.tensors])
        ranks = zip(
            _ranks(start),
            _ranks(self._scan.explore(start, self._scan.rows).carry),
            self.is_lagged,
            strict=True,
        )
        looks_further = any(is_lagged and old == new for old, new, is_lagged in ranks)
        if looks_further or len({frozenset(_plates(x)) for x in self._sites.values()}) > 1:
            raise NotImplementedError(
                f"The enumerated sites {list(self._sites)} of a scan must be in the same plates, "
                "and its carry may hold their values from the last step only. Join a longer "
                "history into one state, or write a loop over ppl.markov."
            )

    def score(self) -> None:
        """Replaces the densities of the sites that depend on the chain."""
        anchor, terms, members = next(iter(self._sites.values())), [], []
        for name, site in self._scan.sites.items():
            fn, value = site["fn"], site["value"]
            shape = broadcast_shape(
                fn.batch_shape,
                value.shape[: value.dim() - len(fn.event_shape)],
                getattr(site["mask"], "shape", ()),
            )
            if (
                not any(-dim <= len(shape) and shape[dim] > 1 for dim in (*self._dims, *self._lags))
                and name not in self._sites
            ):
                continue
            if name in self._sites:  # A mask does not change the law of an enumerated site.
                term = fn.log_prob(value)
                term = term - safe_logsumexp(term, own := site["infer"][LAYOUT].own_dim).unsqueeze(
                    own
                )
            else:
                term = masked_log_prob(fn, value, site["mask"])
                term = scale_and_mask(term, site["scale"] / anchor["scale"], site["mask"])
                inner = list(_plates(site) - _plates(anchor))
                term = term.expand(shape).sum(inner, keepdim=True) if inner else term
                members += [] if site["infer"].get("_deterministic") else [site]
            terms.append(term)
        self._table = self._by_states(sum(terms[1:], terms[0]))
        evidence = self._time.join(self._filter(self._table, safe_logsumexp)[0])
        self._replace_densities(members, evidence, anchor)

    def _by_states(self, table: Tensor) -> Tensor:
        """By step, earlier state and state, and then in the batch dims of the sites."""
        shape = [1] * (len(self._lags) + self._rank - table.dim()) + list(table.shape)
        for dim, size in zip((*self._lags, *self._dims), self._sizes * 2, strict=True):
            shape[dim] = size
        shape[self._time.dim] = self._time.length
        moved = [self._time.dim, *self._lags, *self._dims]
        rest = [1 if dim in moved else shape[dim] for dim in range(-self._rank, 0)]
        states = math.prod(self._sizes)
        return (
            table.expand(shape)
            .movedim(moved, list(range(len(moved))))
            .reshape(-1, states, states, *rest)
        )

    def _replace_densities(self, members: list[Message], evidence: Tensor, anchor: Message) -> None:
        for site, size in zip(self._sites.values(), self._sizes, strict=True):
            shape = broadcast_shape(
                site["value"].shape[: site["value"].dim() - len(site["fn"].event_shape)],
                self._plate_shape(site),
            )
            site["fn"] = Scored(
                evidence.new_full((), -math.log(size)).expand(shape), site["fn"].event_shape
            )
            site["infer"][CHAIN] = self
        bearer = ([site for site in members if site["is_observed"]] or members)[-1:]
        for site in members:
            sizes, bears = self._plate_shape(site), site is bearer[0]
            share = math.prod(self._plate_shape(anchor)) / math.prod(sizes)
            term = evidence * share if bears else evidence.new_zeros(())
            site["fn"] = Scored(
                term.expand(broadcast_shape(term.shape, sizes)), site["fn"].event_shape
            )
            site["mask"], site["scale"] = None if bears else False, anchor["scale"]

    def _plate_shape(self, site: Message) -> list[int]:
        sizes = {frame.dim: frame.size for frame in site["cond_indep_stack"] if frame.vectorized}
        return [max(sizes.get(dim, 1), 1) for dim in range(min(sizes), 0)]

    def _filter(self, table: Tensor, fold: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Each step's evidence, the log chances of the state before it, and those at the end."""

        def step(log_chances: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
            joint = fold(log_chances[:, None] + pairs, 0)
            evidence = fold(joint, 0)
            return joint - evidence.where(evidence > -math.inf, 0.0), evidence

        # The first step's terms are the same for each earlier state.
        start = table.new_full(table.shape[2:], -math.log(table.shape[1]))
        last, evidence, before = recur(step, start, table, len(table), self._scan.reverse)
        return evidence, before, last

    @torch.no_grad()
    def draw(self, maximize: bool) -> dict[str, Tensor]:
        """A path from the posterior, or the likeliest one, repeated along each site's own dim."""

        def choose(log_chances: Tensor, dim: int) -> Tensor:
            noise = 0 if maximize else -(-torch.rand_like(log_chances).clamp(min=1e-30).log()).log()
            return (log_chances + noise).argmax(dim)

        _, before, last = self._filter(self._table, torch.amax if maximize else safe_logsumexp)
        earlier = choose(
            before[:, :, None] + self._table, 1
        )  # For each state that a step may end in.
        path = recur(
            lambda state, row: (row.gather(0, state[None])[0], None),
            choose(last, 0),
            earlier,
            len(earlier),
            not self._scan.reverse,
        ).before
        values, stride = {}, math.prod(self._sizes)
        for (name, support), size in zip(self._supports.items(), self._sizes, strict=True):
            stride //= size
            value = self._time.join(support[path // stride % size], support.dim() - 1)
            values[name] = torch.broadcast_tensors(value, self._sites[name]["value"])[0]
        return values

    def marginal(self, name: str) -> Tensor:
        """The posterior chances of a site's values, along a last dim."""
        site = self._sites[name]
        if self._table[0, 0, 0].numel() * self._time.length != math.prod(self._plate_shape(site)):
            raise NotImplementedError(
                f"The chain of site {name!r} depends on an enumerated site outside its scan, and "
                "ppl has no marginals for that. Draw with infer_discrete instead."
            )
        with torch.enable_grad():
            table = self._table.detach().requires_grad_()
            (pairs,) = torch.autograd.grad(self._filter(table, safe_logsumexp)[0].sum(), table)
        chances = (
            pairs.sum(1).unflatten(1, self._sizes).movedim(1 + list(self._sites).index(name), -1)
        )
        chances = chances.reshape(len(pairs), -1, *pairs.shape[3:], chances.shape[-1]).sum(1)
        return self._time.join(chances, 1).reshape(*self._plate_shape(site), -1)
