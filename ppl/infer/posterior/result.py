"""The result of inference, whichever engine made its draws."""

import os
from collections.abc import Collection
from typing import Any

from torch import Tensor

from ppl.common.messages import check_count
from ppl.infer.posterior import arviz_export, plots, prediction, storage
from ppl.infer.posterior.source import Source
from ppl.infer.posterior.summary import Table, summarise

_MAX_POINTS_SUMMARISED = 500
_MAX_ENTRIES_EXPORTED = 100_000_000
Draws = dict[str, Tensor]


class Posterior:
    """Draws of a model's latents, with their labels."""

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
        return summarise(draws, points, record.structure, prob, self._caption())

    def predict(self, /, *args: Any, num_samples: int = 1000, **kwargs: Any) -> Draws:
        """Runs the model on these arguments, and gives draws of all its sites.

        Observed sites are drawn afresh. In a labelled plate, a known label keeps its posterior
        wherever it now stands, and a new one is drawn from its prior given the fitted parents.
        """
        check_count("num_samples", num_samples, 1)
        source = self._source
        args, kwargs = source.arguments(args, kwargs, "predict")
        draws = source.sample(num_samples, source.record.structure.names("latent", "discrete"))
        with source.workspace.active():
            return prediction.predict(source.model, draws, num_samples, source.record, args, kwargs)

    def to_arviz(self, /, *args: Any, **kwargs: Any) -> Any:
        """The posterior, predictive draws, pointwise log likelihood and data, with labels.

        Without its data, a loaded fit exports the posterior alone. The draws are independent, and
        are laid out as four chains because ArviZ's statistics expect several.
        """
        source = self._source
        chains = source.record.num_chains or 4
        per_chain = max(
            _MAX_ENTRIES_EXPORTED // chains // max(source.record.structure.size(), 1), 25
        )
        draws = {
            name: x.unflatten(0, (chains, -1))[:, :per_chain] for name, x in source.draws().items()
        }
        if not (args or kwargs or source.data):
            return arviz_export.convert({"posterior": draws}, source.record.structure)
        args, kwargs = source.arguments(args, kwargs, "to_arviz")
        source.check_same_data(args, kwargs, "export to ArviZ")
        with source.workspace.active():
            return arviz_export.to_arviz(source.model, draws, args, kwargs)

    def plot_marginals(self, sites: Collection[str] | None = None) -> Any:
        """A matplotlib figure with a density for each scalar, and intervals for each array."""
        source = self._source
        names = sites or [name for name in self._default_sites() if name in source.draws()]
        return plots.marginals(source.draws_of(names), source.record.structure)

    def plot_predictive(self, /, *args: Any, **kwargs: Any) -> Any:
        """A matplotlib figure of the distribution of the data among that of predicted data sets."""
        source = self._source
        args, kwargs = source.arguments(args, kwargs, "plot_predictive")
        predicted = self.predict(*args, num_samples=100, **kwargs)
        with source.workspace.active():
            observed = prediction.observations(source.model, predicted, args, kwargs)
        return plots.predictive_check(observed, predicted)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the draws, labels and parameters to a checkpoint file, without the data."""
        self._source.draws()
        storage.write(path, self._source.record, self._source.workspace)

    def _caption(self) -> str:
        """A warning to print under each summary."""
        return ""

    def _default_sites(self) -> list[str]:
        record = self._source.record
        sites, plates = record.structure
        long = {name for name, plate in plates.items() if plate.holds_data and plate.size > 20}
        # An imputed site shows its values; its latent part also has placeholders for the data.
        imputed = {name for name in sites if f"{name}_unobserved" in sites}
        names = [
            name
            for name in self._source.draws()
            if (
                sites[name].kind == "latent"
                or name in imputed
                or long.isdisjoint(sites[name].plates)
            )
            and not (name.endswith("_unobserved") and name.removesuffix("_unobserved") in imputed)
        ]
        are_few = sum(value.numel() for value in record.params.values()) <= _MAX_POINTS_SUMMARISED
        points = [n for n, value in record.params.items() if are_few or value.numel() == 1]
        return names + points or list(self._source.draws())
