"""What ``ppl.fit`` returns."""

import os
import warnings
from typing import Any, Self

from torch import Tensor

from ppl.common.messages import check_count
from ppl.infer import MCMC, NUTS
from ppl.infer.autoguide import init_to_value
from ppl.infer.mcmc.checks import ConvergenceWarning
from ppl.infer.posterior import plots
from ppl.infer.posterior.result import Posterior
from ppl.infer.posterior.structure import WholePlates
from ppl.infer.posterior.summary import Comparison
from ppl.workflow.diagnosis import Diagnosis
from ppl.workflow.session import Session


class Fit(Posterior):
    """A posterior with its verdict. It comes from :func:`ppl.fit` or :func:`ppl.load`.

    A method that takes the model's arguments uses the training data when it is given none. A
    loaded fit does not have those until :meth:`resume` is called.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._session = session

    @property
    def converged(self) -> bool:
        """Whether the convergence test passed; running out of steps is not enough.

        After NUTS, it says whether the chains have mixed.
        """
        record = self._session.record
        return record.chains_mixed if record.num_chains else record.schedule.converged

    @property
    def method(self) -> str:
        """Where the draws come from: ``"svi"`` or ``"nuts"``."""
        return "nuts" if self._session.record.num_chains else "svi"

    @property
    def losses(self) -> Tensor:
        """The loss at each step of SVI."""
        return self._session.record.losses

    def __repr__(self) -> str:
        record = self._session.record
        state = "converged" if record.schedule.converged else "NOT converged"
        parts = record.description, f"{state} after {len(self.losses):,} steps", record.sequel
        return f"<Fit: {'; '.join(filter(None, parts))}>"

    def diagnose(self) -> Diagnosis:
        """Checks the fit against the model. Print the result for the reason and a next step."""
        return self._session.record.diagnosis or self._session.verdict().diagnosis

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

    def plot_loss(self) -> Any:
        """A matplotlib figure of the loss curve."""
        return plots.loss_curve(self.losses, self.converged)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes draws, verdict and training state to a checkpoint file, without the data."""
        self.diagnose()
        super().save(path)

    def resume(
        self, /, *args: Any, steps: int | None = None, progress_bar: bool = True, **kwargs: Any
    ) -> Self:
        """Trains for ``steps`` more steps, or until it converges. It returns this same fit.

        If the draws came from NUTS, new chains follow that are twice as long.
        """
        if steps is not None:
            check_count("steps", steps, 1)
        args, kwargs = self._session.arguments(args, kwargs, "resume")
        self._session.resume(args, kwargs, steps, progress_bar)
        return self

    def _caption(self) -> str:
        diagnosis = self._session.record.diagnosis
        if not self.converged:
            return "The fit has not converged: see fit.diagnose()."
        is_doubted = diagnosis and not diagnosis.trustworthy
        return "The fit is not trustworthy: see fit.diagnose()." if is_doubted else ""
