"""From a model to a posterior in one call, and back from a file."""

import inspect
import os
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

from ppl.ambient import HANDLER_STACK
from ppl.common.messages import check_count
from ppl.infer.elbo import ELBO
from ppl.infer.posterior import storage
from ppl.infer.posterior.engines import from_file
from ppl.infer.posterior.result import Posterior
from ppl.infer.posterior.workspace import Workspace
from ppl.optim import PyroOptim
from ppl.poutine.frames import naming_unconverted
from ppl.poutine.messenger import unwrap
from ppl.poutine.seed_messenger import SeedMessenger
from ppl.util import user_stacklevel
from ppl.workflow.approximation import Choices
from ppl.workflow.result import Fit
from ppl.workflow.session import Session, fresh_guide
from ppl.workflow.storage import NUTS_BUDGET, Record

_METHODS = ("auto", "svi", "nuts")
_UNSET: Any = object()


def fit(
    model: Callable[..., Any],
    /,
    *args: Any,
    method: str = _UNSET,
    nuts_budget: float = _UNSET,
    guide: Callable[..., Any] | None = None,
    optim: PyroOptim | None = None,
    loss: ELBO | Callable[..., Any] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    restarts: int | None = None,
    progress_bar: bool = True,
    **kwargs: Any,
) -> Fit:
    """Fits ``model(*args, **kwargs)`` and checks the result. It chooses whatever is not given.

    The fit has parameters of its own, and leaves the parameter store as it is.

    >>> def model(y=None):
    ...     level = ppl.sample("level", dist.Normal(0.0, 1.0))
    ...     ppl.sample("y", dist.Normal(level, 1.0), obs=y)
    >>> fit = ppl.fit(model, torch.tensor(4.0), progress_bar=False)
    >>> round(fit.summary()["level"]["mean"]), fit.diagnose().trustworthy
    (2, True)

    :param method: ``"svi"`` fits variationally, and ``"nuts"`` then samples from that fit. The
        default, ``"auto"``, samples only if the fit fails its checks; but a ``guide``, ``optim``,
        ``loss`` or ``steps``, or a model that subsamples, makes it ``"svi"``.
    :param nuts_budget: the seconds that NUTS may take, estimated from counts of work; by default
        60. Like ``method``, it goes to the model instead if that has a parameter of its name.
    :param guide: a guide, or a class of autoguide. By default, a normal one that suits the size.
    :param optim: an optimizer, to use as it is.
    :param loss: an ELBO or a loss function, as for ``SVI``.
    :param steps: how many steps to take; by default, as many as convergence needs.
    :param seed: makes the fit and its draws repeatable. Without it they follow the global seed.
    :param restarts: the number of starts of the search for modes.
    """
    _check_model(model)
    for name, count, least in (("steps", steps, 1), ("restarts", restarts, 1), ("seed", seed, 0)):
        if count is not None:
            check_count(name, count, least)
    if not all(isinstance(handler, SeedMessenger) for handler in HANDLER_STACK.get()):
        warnings.warn(
            "ppl.fit ignores the handlers around its call. Apply them to the model instead, as in "
            "ppl.fit(poutine.condition(model, data)).",
            stacklevel=user_stacklevel(),
        )
    seed, choices = None if seed is None else int(seed), Choices(guide, optim, loss)
    kwargs = kwargs | _meant_for(model, args, {"method": method, "nuts_budget": nuts_budget})
    is_tuned = steps is not None or any(choice is not None for choice in choices)
    method = _method(_UNSET if "method" in kwargs else method, is_tuned)
    budget = _budget(_UNSET if "nuts_budget" in kwargs else nuts_budget)
    spare = fresh_guide(guide) if restarts else None
    best = Session(model, choices, Workspace(seed), method, budget)
    with naming_unconverted(model, args, kwargs, watches=False):
        has_searched = best.start(args, kwargs, steps, restarts, progress_bar)
    if not has_searched:
        for _ in range(1, restarts or 1):
            workspace = Workspace(None if seed is None else best.workspace.next_seed())
            other = Session(
                model, choices._replace(guide=fresh_guide(spare)), workspace, method, budget
            )
            other.start(args, kwargs, steps, None, progress_bar)
            best = min(best, other, key=Session.final_loss)
    best.conclude()
    return Fit(best)


def _meant_for(model: Callable[..., Any], args: tuple, options: dict[str, Any]) -> dict[str, Any]:
    """The given options that are the model's own keywords, as they were before ours existed."""
    given = {name: value for name, value in options.items() if value is not _UNSET}
    inner = unwrap(model)
    try:
        signature = inspect.signature(getattr(inner, "forward", inner))
        filled = signature.bind_partial(*args).arguments
    except (TypeError, ValueError):
        return {}
    free = [x for name, x in signature.parameters.items() if name not in filled]
    names = {x.name for x in free if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
    value = given.get("method", "auto")
    if any(x.kind == x.VAR_KEYWORD for x in free) and not (
        isinstance(value, str) and value in _METHODS
    ):
        names.add("method")
    return {name: value for name, value in given.items() if name in names}


def _method(method: Any, is_tuned: bool) -> str:
    method = "auto" if method is _UNSET else method
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f'method must be "auto", "svi" or "nuts", but got {method!r}.')
    if is_tuned and method == "nuts":
        raise ValueError(
            'guide, optim, loss and steps are choices for SVI, and do not go with method="nuts". '
            "Leave them out, or run MCMC(NUTS(model)) with settings of your own."
        )
    return "svi" if is_tuned else method


def _budget(seconds: Any) -> float:
    if seconds is _UNSET:
        return NUTS_BUDGET
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) >= 0:
        raise ValueError(
            f"nuts_budget must be a number of seconds, 0 or more, but got {seconds!r}."
        )
    return float(seconds)


def load(
    path: str | os.PathLike[str],
    model: Callable[..., Any],
    *,
    guide: Callable[..., Any] | None = None,
    optim: PyroOptim | None = None,
    loss: ELBO | Callable[..., Any] | None = None,
) -> Fit | Posterior:
    """Reads what the ``save`` of any result wrote. It summarises and predicts without the data.

    Only ``resume`` needs the ``guide``, ``optim`` and ``loss`` that were given to ``ppl.fit``.
    """
    _check_model(model)
    data, workspace = storage.read(path)
    if "schedule" not in data:  # It is from SVI or MCMC, and cannot be resumed.
        return from_file(model, data, workspace)
    record = Record.from_file(data)
    choices = Choices(guide, optim, loss)
    if guide is not None and "guide" not in record.given:
        raise ValueError("This fit was made with ppl.fit's own guide. Load it without guide=.")
    session = Session(model, choices, workspace, record.method, record.nuts_budget)
    session.record = record
    return Fit(session)


def _check_model(model: object) -> None:
    if isinstance(model, type) or not callable(model):
        raise TypeError(f"The model must be a function or a module, but got {model!r}.")
