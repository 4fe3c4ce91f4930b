"""What ``ppl.fit`` returns."""

import os
import warnings
from collections.abc import Collection
from typing import Any, Self

import torch
from torch import Tensor

from ppl.infer import MCMC, NUTS
from ppl.infer.autoguide import init_to_value
from ppl.infer.mcmc.checks import ConvergenceWarning
from ppl.infer.mcmc.hmc import check_count
from ppl.infer.posterior import arviz_export, prediction
from ppl.infer.posterior.structure import WholePlates
from ppl.infer.posterior.summary import Comparison, Table, summarise
from ppl.workflow import plots, storage
from ppl.workflow.diagnosis import Diagnosis, diagnose
from ppl.workflow.session import Session

_MAX_POINTS_SUMMARISED = 500
_MAX_ENTRIES_EXPORTED = 100_000_000
Draws = dict[str, Tensor]


class Fit:
    """A posterior with its verdict. It comes from :func:`ppl.fit` or :func:`ppl.load`.

    A method that takes the model's arguments uses the training data when it is given none. A
    loaded fit does not have those until :meth:`resume` is called.
    """

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def converged(self) -> bool:
        """Whether the convergence test passed; running out of steps is not enough."""
        return self._session.record.schedule.converged

    @property
    def losses(self) -> Tensor:
        """The loss at each step of SVI."""
        return self._session.record.losses

    @property
    def params(self) -> dict[str, Tensor]:
        """The point estimate of each of the model's ``ppl.param`` and module parameters."""
        return {name: value.clone() for name, value in self._session.record.params.items()}

    def __repr__(self) -> str:
        state = "converged" if self.converged else "NOT converged"
        return (
            f"<Fit: {self._session.record.description}; {state} after {len(self.losses):,} steps>"
        )

    def diagnose(self) -> Diagnosis:
        """Checks the fit against the model. Print the result for the reason and a next step."""
        session, record = self._session, self._session.record
        if record.diagnosis is None:
            with session.workspace.active(record.seed + 1), torch.no_grad():
                record.diagnosis = diagnose(session.live)
        return record.diagnosis

    def sample(self, num_samples: int = 1000) -> Draws:
        """Draws of each latent and deterministic site, shaped ``(num_samples, *site shape)``.

        A loaded fit picks among the draws that were saved with it.
        """
        check_count("num_samples", num_samples, 1)
        with self._session.workspace.active():
            return self._session.sample(num_samples, "latent", "discrete", "deterministic")

    def summary(self, sites: Collection[str] | None = None, prob: float = 0.9) -> Table:
        """The mean, sd and central interval of mass ``prob`` of each entry of ``sites``.

        By default those are the continuous latents, the small parameters, and any other sites
        that are not as long as the data.
        """
        record = self._session.record
        names = [sites] if isinstance(sites, str) else sites or self._default_sites()
        caption = "" if self.converged else "The fit has not converged: see fit.diagnose()."
        if self.converged and record.diagnosis and not record.diagnosis.trustworthy:
            caption = "The fit is not trustworthy: see fit.diagnose()."
        draws = self._session.draws_of([name for name in names if name not in record.params])
        points = {name: record.params[name] for name in names if name in record.params}
        return summarise(draws, points, record.structure, prob, caption)

    def predict(self, /, *args: Any, num_samples: int = 1000, **kwargs: Any) -> Draws:
        """Runs the model on these arguments, and gives draws of all its sites.

        Observed sites are drawn afresh. In a labelled plate, a known label keeps its posterior
        wherever it now stands, and a new one is drawn from its prior given the fitted parents.
        """
        check_count("num_samples", num_samples, 1)
        session = self._session
        args, kwargs = session.arguments(args, kwargs, "predict")
        with session.workspace.active():
            draws = session.sample(num_samples, "latent", "discrete")
            return prediction.predict(
                session.model, draws, num_samples, session.record, args, kwargs
            )

    def check_against_nuts(
        self, /, *args: Any, num_samples: int = 1000, **kwargs: Any
    ) -> Comparison:
        """Runs four NUTS chains of ``num_samples`` draws, and compares means and spreads."""
        session = self._session
        args, kwargs = session.arguments(args, kwargs, "check_against_nuts")
        session.check_same_data(args, kwargs, "compare with NUTS")
        draws, structure = session.draws(), session.record.structure
        # Starting where the fit is keeps the chains in its labelling of a mixture.
        start = {name: draws[name][0] for name in structure.names("latent") if name in draws}
        kernel = NUTS(WholePlates()(session.model), init_strategy=init_to_value(values=start))
        mcmc = MCMC(kernel, num_samples, num_chains=4, disable_progbar=True)
        with session.workspace.active(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            mcmc.run(*args, **kwargs)
        problems = " ".join(str(x.message) for x in caught if x.category is ConvergenceWarning)
        return Comparison(draws, mcmc.get_samples(), structure, problems)

    def to_arviz(self, /, *args: Any, **kwargs: Any) -> Any:
        """The posterior, predictive draws, pointwise log likelihood and data, with labels.

        Without its data, a loaded fit exports the posterior alone. The draws are independent, and
        are laid out as four chains because ArviZ's statistics expect several.
        """
        session = self._session
        per_chain = max(_MAX_ENTRIES_EXPORTED // 4 // max(session.record.structure.size(), 1), 25)
        draws = {
            name: x.unflatten(0, (4, -1))[:, :per_chain] for name, x in session.draws().items()
        }
        if not (args or kwargs or session.has_data()):
            return arviz_export.convert({"posterior": draws}, session.record.structure)
        args, kwargs = session.arguments(args, kwargs, "to_arviz")
        session.check_same_data(args, kwargs, "export to ArviZ")
        with session.workspace.active():
            return arviz_export.to_arviz(session.model, draws, args, kwargs)

    def plot_loss(self) -> Any:
        """A matplotlib figure of the loss curve."""
        return plots.loss_curve(self.losses, self.converged)

    def plot_marginals(self, sites: Collection[str] | None = None) -> Any:
        """A matplotlib figure with a density for each scalar, and intervals for each array."""
        session = self._session
        names = sites or [name for name in self._default_sites() if name in session.draws()]
        return plots.marginals(session.draws_of(names), session.record.structure)

    def plot_predictive(self, /, *args: Any, **kwargs: Any) -> Any:
        """A matplotlib figure of the distribution of the data among that of predicted data sets."""
        session = self._session
        args, kwargs = session.arguments(args, kwargs, "plot_predictive")
        predicted = self.predict(*args, num_samples=100, **kwargs)
        with session.workspace.active():
            observed = prediction.observations(session.model, predicted, args, kwargs)
        return plots.predictive_check(observed, predicted)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes draws, verdict and training state to a checkpoint file, without the data."""
        self._session.draws()
        self.diagnose()
        storage.write(path, self._session.record, self._session.workspace.values)

    def resume(
        self, /, *args: Any, steps: int | None = None, progress_bar: bool = True, **kwargs: Any
    ) -> Self:
        """Trains for ``steps`` more steps, or until it converges. It returns this same fit."""
        if steps is not None:
            check_count("steps", steps, 1)
        args, kwargs = self._session.arguments(args, kwargs, "resume")
        self._session.resume(args, kwargs, steps, progress_bar)
        return self

    def _default_sites(self) -> list[str]:
        record = self._session.record
        sites, plates = record.structure
        long = {name for name, plate in plates.items() if plate.holds_data and plate.size > 20}
        # An imputed site shows its values; its latent part also has placeholders for the data.
        imputed = {name for name in sites if f"{name}_unobserved" in sites}
        names = [
            name
            for name in self._session.draws()
            if (
                sites[name].kind == "latent"
                or name in imputed
                or long.isdisjoint(sites[name].plates)
            )
            and not (name.endswith("_unobserved") and name.removesuffix("_unobserved") in imputed)
        ]
        are_few = sum(value.numel() for value in record.params.values()) <= _MAX_POINTS_SUMMARISED
        points = [n for n, value in record.params.items() if are_few or value.numel() == 1]
        return names + points or list(self._session.draws())
