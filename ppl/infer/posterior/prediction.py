"""Runs a fitted model on any arguments, once for each posterior draw."""

import warnings
import zlib
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ppl import poutine
from ppl.common.messages import did_you_mean, listing
from ppl.infer.discrete import infer_discrete
from ppl.infer.posterior.arguments import fingerprints
from ppl.infer.posterior.carry import Carry, Parents, Redraw, replica
from ppl.infer.posterior.likelihood import pointwise, row_wise
from ppl.infer.posterior.storage import PosteriorRecord
from ppl.infer.posterior.structure import (
    Model,
    Structure,
    WholePlates,
    counted_entries,
    enumerating,
    value_sites,
)
from ppl.infer.tracing.draws import Values, map_draws
from ppl.infer.tracing.sites import plate_depth
from ppl.poutine.runtime import NonlocalExit
from ppl.util import preserve_rng_state, set_rng_seed, user_stacklevel


class Rerun:
    """A model with its arguments and ``count`` draws. The fit's workspace must be active.

    :param same_rows: takes unlabelled rows to be the fitted ones, whatever the arguments hold.
    """

    def __init__(
        self,
        model: Model,
        record: PosteriorRecord,
        args: tuple,
        kwargs: dict[str, Any],
        draws: Values,
        count: int,
        same_rows: bool = False,
    ) -> None:
        self._model, self._args, self._kwargs = WholePlates()(model), args, kwargs
        self._record, self._count, fitted = record, count, record.structure
        self._draws = {n: draws[n] for n in fitted.names("latent", "discrete") if n in draws}
        self._same_rows = same_rows or {*fingerprints(args, kwargs)} <= {*record.fingerprints}
        self._doubts: set[str] = set()
        self._settled: list[str] = []
        carry = self._carry(self._first())
        with torch.no_grad():
            trace = poutine.trace(carry(self._model)).get_trace(*args, **kwargs)
        self._sites, self._dropped = value_sites(trace), carry.dropped
        self._nesting = plate_depth(self._sites.values())
        #: The sites and plates with these arguments.
        self.present = present = Structure.of(trace)
        # The latents that are drawn from their priors, at least in part.
        latents = present.names("latent", "discrete")
        self._new = [name for name in latents if name in carry.extended or name not in self._draws]
        lost, new = _latents_only_in(fitted, present), _latents_only_in(present, fitted)
        if lost and new:
            self._doubts.add(
                f"The model now lacks the fitted site {lost[0]!r}, and has a site {new[0]!r} that "
                "was not fitted, which is drawn from its prior. Is it the model that was fitted?"
            )
        self._settle_new_labels()

    def predict(self, keep: Collection[str], replicas: Collection[str] | None = None) -> Values:
        """Draws of all sites, of which the observed ones are drawn afresh but for those to keep.

        With ``replicas`` it gives those sites alone, and draws them even where others see data.
        """
        sites, observed = self.present.sites, self.present.names("observed")
        names = [name for name, site in sites.items() if site.kind != "factor"]
        _check_names(replicas or (), names, "site")
        _check_names(keep, [sites[x].part_of or x for x in observed], "site with data to keep")
        kept = {name for name in observed if (sites[name].part_of or name) in keep}
        parts = [name for name in sites if sites[name].part_of]
        parents = self._parents(kept | set(parts)) if kept or parts else {}
        used = {name for found in parents.values() for name in found}
        given = kept | {name for name in parts if name in used and name in observed}
        # A discrete site that had data in the fit is an outcome, and no latent.
        unfitted = self._record.structure.names("observed")
        inferred = [x for x in self._new if kept and x not in unfitted and self._is_listable(x)]
        fresh = {*self._new, *observed} - {*given, *inferred}
        self._doubt_new_parents(kept, parents, fresh)
        self._warn(excused={*inferred, *(name for name in parts if name not in used)})

        def run(draw: Values) -> Values:
            model = self._carry(draw, inferred)(
                Redraw(given, fresh if inferred else ())(self._model)
            )
            if inferred:
                model = infer_discrete(enumerating(model, inferred), -1 - self._nesting)
            found = poutine.trace(model).get_trace(*self._args, **self._kwargs).nodes
            if replicas is None:
                return {name: found[name]["value"] for name in names}
            values = {name: found[name]["value"] for name in replicas}
            return values | {n: replica(found[n]["fn"], x) for n, x in values.items() if n in given}

        return map_draws(run, self._draws, self._count, label="predicting")

    def computed(self, names: Collection[str]) -> Values:
        """Draws of these deterministic sites, with the data as they are."""

        def run(draw: Values) -> Values:
            model = poutine.trace(self._carry(draw)(self._model))
            found = model.get_trace(*self._args, **self._kwargs).nodes
            return {name: found[name]["value"] for name in names}

        return map_draws(run, self._draws, self._count, label="drawing") if names else {}

    def log_likelihood(self) -> tuple[Values, Structure]:
        """The pointwise scores, and the present structure with an entry for each of them."""
        fitted, members = self._record.structure.names("observed"), dict[str, list[str]]()
        summed = [x for x in self.present.names("discrete") if row_wise(self._sites[x])]
        summed = [name for name in summed if name not in fitted]

        def run(draw: Values, members: dict[str, list[str]] | None = None) -> Values:
            fresh = {*self._new} - {*summed}
            model = self._carry(draw, summed)(Redraw(self.present.sites, fresh)(self._model))
            return pointwise(model, self._args, self._kwargs, summed, self._nesting, members)

        try:
            if summed:
                run(self._first(), members)
        except (ValueError, RuntimeError, IndexError, TypeError) as error:
            self._doubts.add(
                f"The log likelihood is conditional on the discrete sites {listing(summed)}, which "
                f"makes LOO too optimistic. They cannot be summed out: {error}"
            )
            summed = []
        self._warn(excused=summed)
        scores = map_draws(run, self._draws, self._count, label="scoring")
        sites = {key: self.present.sites[names[0]] for key, names in members.items()}
        return scores, self.present._replace(sites=self.present.sites | sites)

    def observations(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The data at each observed site, and which of their entries count."""
        sites = {name: self._sites[name] for name in self.present.names("observed")}
        return {n: (x["value"], counted_entries(x) & ~x["value"].isnan()) for n, x in sites.items()}

    def outcomes(self, keep: Collection[str]) -> list[str]:
        """The sites that have data now or had in the fit; failing any, the last random one."""
        observed = {*self.present.names("observed"), *self._record.structure.names("observed")}
        random = self.present.names("latent", "discrete", "observed")
        names = [
            x for x in random if x in observed and (self.present.sites[x].part_of or x) not in keep
        ]
        return names or random[-1:]

    def _first(self) -> Values:
        return {name: values[0].clone() for name, values in self._draws.items()}

    def _carry(self, draw: Values, enumerated: Collection[str] = ()) -> Carry:
        draw = {name: value for name, value in draw.items() if name not in enumerated}
        carry = Carry(draw, self._record, self._same_rows, self._doubts, self._settled)
        carry.nesting = self._nesting if enumerated else None
        return carry

    def _is_listable(self, name: str) -> bool:
        return getattr(self._sites[name]["fn"], "has_enumerate_support", False)

    def _settle_new_labels(self) -> None:
        """Draws the latents of new labels from a seed of their own, so that calls share them.

        It stops at the first site that each call draws anew, as later ones may depend on it.
        """
        names, sites = [], self.present.sites
        for name in self.present.names("latent", "discrete", "observed"):
            is_labelled = sites[name].steps or any(map(self.present.labels, sites[name].plates))
            was_observed = name in self._record.structure.names("observed")
            if was_observed or sites[name].kind == "observed" or name in self._dropped:
                break
            if name in self._new:
                if not (is_labelled and sites[name].kind == "latent"):
                    break
                names.append(name)
        if not names or self._record.is_prior:
            return

        def run(draw: Values) -> Values:
            # What follows these sites would use up random numbers that depend on the arguments.
            def is_past(_: object) -> bool:
                return names[-1] in tracer.trace.nodes

            with poutine.trace() as tracer, suppress(NonlocalExit):
                poutine.escape(self._carry(draw)(self._model), is_past)(*self._args, **self._kwargs)
            return {name: tracer.trace.nodes[name]["value"] for name in names}

        labels = [(sites[x].steps, *map(self.present.labels, sites[x].plates)) for x in names]
        with preserve_rng_state():
            set_rng_seed(zlib.crc32(repr((self._record.seed, labels)).encode()))
            self._draws |= map_draws(run, self._draws, self._count)
        self._settled = names

    def _parents(self, kept: Collection[str]) -> dict[str, list[str]]:
        parents = Parents()
        with torch.no_grad(), parents.tracker, parents, self._carry(self._first()), Redraw(kept):
            self._model(*self._args, **self._kwargs)
        return parents.of

    def _doubt_new_parents(
        self, kept: Collection[str], parents: dict[str, list[str]], fresh: Collection[str]
    ) -> None:
        reached = set(kept)
        for name in reversed(parents):
            if name in reached and (name in kept or name in self._new or name in fresh):
                reached.update(parents[name])
        if blind := [name for name in fresh if name in reached and self._counts(name)]:
            self._doubts.add(
                f"The kept data depend on site {min(blind)!r}, which is drawn without regard to "
                "them. Keep it too if it has data, or fit again with these data included."
            )

    def _counts(self, name: str) -> bool:
        return bool(counted_entries(self._sites[name]).any())

    def _warn(self, excused: Collection[str]) -> None:
        doubts = set(self._doubts)
        for name, plate in self._dropped.items():
            old, new = (x.plates[plate].size for x in (self._record.structure, self.present))
            is_row_class = self._is_listable(name) and old != new
            if not (name in excused or is_row_class) and self._counts(name):
                doubts.add(
                    f"Plate {plate!r} had {old} rows in the fit, and has {new} with these other "
                    f"arguments. They are taken as new rows, and site {name!r} is drawn from its "
                    "prior. To keep the fitted rows, as in a forecast, give the plate labels=."
                )
        for doubt in sorted(doubts):
            warnings.warn(doubt, stacklevel=user_stacklevel())


def _check_names(names: Collection[str], known: Collection[str], what: str) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"With these arguments, {unknown[0]!r} is no {what}.{did_you_mean(unknown[0], known)} "
            f"The model has {listing(map(repr, known), 20) or 'none'}."
        )


def _latents_only_in(one: Structure, other: Structure) -> list[str]:
    """A labelled loop is left out, as its sites come and go with its labels."""
    return [n for n in one.names("latent") if n not in other.sites and not one.sites[n].steps]
