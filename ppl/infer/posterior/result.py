"""The result of inference, whichever engine made its draws."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ppl.common.messages import check_count
from ppl.infer.posterior import arviz_export, likelihood, plots, storage
from ppl.infer.posterior.prediction import Rerun
from ppl.infer.posterior.source import Source
from ppl.infer.posterior.summary import Table, summarise
from ppl.poutine.frames import naming_unconverted

_MAX_POINTS_SUMMARISED = 500
_MAX_ENTRIES_EXPORTED = 100_000_000
_DRAWS_PLOTTED = 400
Draws = dict[str, Tensor]


class Posterior:
    """Draws of a model's latents, with their labels.

    It comes from ``ppl.fit``, ``svi.posterior``, ``mcmc.posterior``, ``ppl.prior`` or ``ppl.load``.
    A method that takes the model's arguments uses the training data when it is given none. A
    keyword that the model has too goes to the model, except for ``predict``'s ``num_samples``.
    """

    def __init__(self, source: Source) -> None:
        self._source = source

    def __repr__(self) -> str:
        return f"<Posterior: draws from {self._source.record.description}>"

    @property
    def params(self) -> dict[str, Tensor]:
        """The point estimate of each of the model's ``ppl.param`` and module parameters."""
        return {name: value.clone() for name, value in self._source.record.params.items()}

    def sample(self, num_samples: int = 1000) -> Draws:
        """Draws of each latent and deterministic site, shaped ``(num_samples, *site shape)``.

        Each call gives the same draws, in the order in which :meth:`predict` uses them.
        """
        check_count("num_samples", num_samples, 1)
        return self._source.sample(num_samples)

    def summary(self, sites: Collection[str] | None = None, prob: float = 0.9) -> Table:
        """The mean, sd and central interval of mass ``prob`` of each entry of ``sites``.

        By default those are the continuous latents, the small parameters, and any other sites
        that are not as long as the data.
        """
        record = self._source.record
        names = [sites] if isinstance(sites, str) else sites or self._default_sites()
        draws = self._source.draws_of([name for name in names if name not in record.params])
        points = {name: record.params[name] for name in names if name in record.params}
        # A large site is drawn for the occasion, and not along the chains.
        chains = record.num_chains if draws.keys() <= self._source.draws().keys() else 0
        return summarise(draws, points, record.structure, prob, self._caption(), chains)

    def predict(self, /, *args: Any, num_samples: int = 1000, **kwargs: Any) -> Draws:
        """Runs the model on these arguments, and gives draws of all its sites.

        Observed sites are drawn afresh. In a labelled plate, a known label keeps its posterior
        wherever it now stands, and a new one is drawn from its prior given the fitted parents.
        Each call uses the same posterior draws, so the difference of two calls is a contrast.

        The keyword ``keep`` names observed sites whose data stand. The discrete latents of new rows
        are then drawn given those data.
        """
        (keep,) = self._source.options(args, kwargs, keep=())
        with self._rerun(args, kwargs, num_samples, "predict") as rerun:
            return rerun.predict(_names(keep))

    def log_likelihood(self, /, *args: Any, **kwargs: Any) -> Draws:
        """The log density of each observation and factor under each of ``num_samples=1000`` draws.

        The data may be new. Discrete latents in plates are summed out, and sites that share one
        are scored together, under a name such as ``"height+weight"``.
        """
        (count,) = self._source.options(args, kwargs, num_samples=1000)
        with self._rerun(args, kwargs, count, "log_likelihood") as rerun:
            return rerun.log_likelihood()[0]

    def to_arviz(self, /, *args: Any, **kwargs: Any) -> Any:
        """The posterior, predictive draws, pointwise log likelihood and data, with labels.

        Without its data, a loaded result exports the posterior alone. Independent draws are laid
        out as four chains, because ArviZ's statistics expect several. The keywords are:

        - ``num_samples``: the most draws to export; by default all, or fewer of a large model.
        - ``groups``: those to export, under ArviZ's names, such as ``["log_likelihood"]``.
        - ``join``: whether to make one variable of the log likelihood, as ``az.loo`` needs. By
          default that is done if it has factors.
        """
        options = self._source.options(args, kwargs, num_samples=None, groups=None, join=None)
        return self._export(args, kwargs, *options)

    def plot_marginals(self, sites: Collection[str] | None = None) -> Any:
        """A matplotlib figure with a density for each scalar, and intervals for each array."""
        source = self._source
        names = sites or [name for name in self._default_sites() if name in source.draws()]
        return plots.marginals(source.draws_of(names), source.record.structure)

    def plot_predictive(self, /, *args: Any, **kwargs: Any) -> Any:
        """A matplotlib figure of the distribution of the data among that of predicted data sets.

        The keyword ``sites`` chooses the sites, by default the observed ones. ``against`` is a
        covariate or the name of a plate, along which to show the predictions as a band instead.
        """
        options = self._source.options(args, kwargs, sites=None, against=None, keep=())
        sites, against, keep = options
        with self._rerun(args, kwargs, _DRAWS_PLOTTED, "plot_predictive") as rerun:
            names = _names(sites or ()) or rerun.outcomes(_names(keep))
            predicted, observed = rerun.predict(_names(keep), names), rerun.observations()
        if against is None:
            return plots.predictive_check(observed, predicted)
        return plots.predictive_band(observed, predicted, against, rerun.present)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the draws, labels and parameters to a checkpoint file, without the data."""
        self._source.draws()
        storage.write(path, self._source.record, self._source.workspace)

    def _caption(self) -> str:
        """A warning to print under each summary."""
        return ""

    @contextmanager
    def _rerun(self, args: tuple, kwargs: Any, count: int, method: str) -> Iterator[Rerun]:
        check_count("num_samples", count, 1)
        source, record = self._source, self._source.record
        draws, seed = source.sample(count, record.structure.names("latent", "discrete")), None
        if record.is_prior and (args or kwargs):  # Without data, its outcomes are among its draws.
            draws, seed = {}, record.seed
        args, kwargs = source.arguments(args, kwargs, method)
        with (
            source.workspace.active(seed),
            naming_unconverted(source.model, args, kwargs, watches=False),
        ):
            yield Rerun(source.model, record, args, kwargs, draws, count)

    def _export(self, args: tuple, kwargs: Any, count: int | None, groups: Any, join: Any) -> Any:
        source, record = self._source, self._source.record
        wanted, structure = arviz_export.chosen_groups(groups), record.structure
        chains = record.num_chains or 4
        if count is None:
            count = max(_MAX_ENTRIES_EXPORTED // max(structure.size(), 1), 25 * chains)
        draws = {name: x.unflatten(0, (chains, -1)) for name, x in source.draws().items()}
        draws = dict(arviz_export.thinned(draws, count))
        found = {
            "posterior": draws,
            "sample_stats": arviz_export.thinned(record.sample_stats, count),
        }
        if args or kwargs or source.data or (groups is not None and set(wanted) - set(found)):
            args, kwargs = source.arguments(args, kwargs, "to_arviz")
            source.check_same_data(args, kwargs, "export to ArviZ")
            length = next(iter(draws.values())).shape[1] if draws else 1
            flat = {name: x.flatten(0, 1) for name, x in draws.items()}
            with source.workspace.active():
                rerun = Rerun(source.model, record, args, kwargs, flat, chains * length, True)
                made, structure = {}, rerun.present
                if "posterior" in wanted:
                    large = [name for name in structure.names("deterministic") if name not in flat]
                    made["posterior"] = flat | rerun.computed(large)
                observed = {name: data for name, (data, _) in rerun.observations().items()}
                if "posterior_predictive" in wanted and observed:
                    made["posterior_predictive"] = rerun.predict((), list(observed))
                if "log_likelihood" in wanted and not record.is_prior:
                    scores, structure = rerun.log_likelihood()
                    has_factor = any(structure.sites[name].kind == "factor" for name in scores)
                    if has_factor if join is None else join:
                        scores = likelihood.joined(scores, structure)
                    made["log_likelihood"] = scores
            for group, tensors in made.items():
                found[group] = {name: x.unflatten(0, (chains, -1)) for name, x in tensors.items()}
            found["observed_data"] = observed
        stage = "prior" if record.is_prior else "posterior"
        chosen = {x.replace("posterior", stage): found[x] for x in wanted if x in found}
        return arviz_export.convert(chosen, structure)

    def _default_sites(self) -> list[str]:
        record = self._source.record
        sites, plates = record.structure
        long = {name for name, plate in plates.items() if plate.holds_data and plate.size > 20}
        # An imputed site shows its values; its latent part also has placeholders for the data.
        imputed = {site.part_of for site in sites.values()}
        names = [
            name
            for name in self._source.draws()
            if (
                sites[name].kind == "latent"
                or name in imputed
                or long.isdisjoint(sites[name].plates)
            )
            and sites[name].part_of is None
        ]
        are_few = sum(value.numel() for value in record.params.values()) <= _MAX_POINTS_SUMMARISED
        points = [n for n, value in record.params.items() if are_few or value.numel() == 1]
        return names + points or list(self._source.draws())


def _names(names: Collection[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
