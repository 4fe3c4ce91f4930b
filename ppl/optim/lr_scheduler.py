"""Learning-rate schedules: each of torch's schedulers, for parameters that appear as they run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from ppl.common.interrupts import DeferInterrupt
from ppl.optim.optim import Entry, Options, PyroOptim, name_of
from ppl.optim.optimizers import NamedOptim, merge_options

__all__ = ["PyroLRScheduler"]

Constructor = Callable[..., LRScheduler]


class PyroLRScheduler(PyroOptim):
    """An optimizer whose learning rate follows a torch scheduler. Call :meth:`step` to advance it.

    A parameter's schedule begins when the parameter is first seen.

    :param scheduler_constructor: a class from ``torch.optim.lr_scheduler``, or a function like one.
    :param optim_args: the scheduler's keyword arguments, with ``"optimizer"``, a class such as
        ``torch.optim.Adam``, and ``"optim_args"``, as for :class:`~ppl.optim.PyroOptim`.
    :param clip_args: as for :class:`~ppl.optim.PyroOptim`.
    """

    def __init__(
        self,
        scheduler_constructor: Constructor,
        optim_args: Mapping[str, Any],
        clip_args: Options | None = None,
    ) -> None:
        if not isinstance(optim_args, Mapping) or "optimizer" not in optim_args:
            raise ValueError(
                "A scheduler needs an optimizer among its arguments, as in "
                "{'optimizer': torch.optim.Adam, 'optim_args': {'lr': 0.01}, ...}."
            )
        self.pt_scheduler_constructor = scheduler_constructor
        self.kwargs = dict(optim_args)
        optimizer = self.kwargs.pop("optimizer")
        if isinstance(optimizer, type) and issubclass(optimizer, NamedOptim):
            optimizer = optimizer._constructor
        if isinstance(optimizer, PyroOptim | Optimizer):
            raise TypeError(
                "'optimizer' must be a class, such as torch.optim.Adam, not an instance. Put its "
                "arguments in 'optim_args'."
            )
        super().__init__(optimizer, self.kwargs.pop("optim_args", {}), clip_args)

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Advances the schedule. Takes what torch's does: a loss for ``ReduceLROnPlateau``."""
        with DeferInterrupt():
            for entry in self._entries.copy().values():
                _scheduler(entry).step(*args, **kwargs)
            for name, state in self._waiting.items():
                entry = self._stand_in(name, state)
                _scheduler(entry).step(*args, **kwargs)
                advanced = self._state_of(entry)
                state["scheduler"] = advanced["scheduler"]
                state["optimizer"]["param_groups"] = advanced["optimizer"]["param_groups"]

    def kind(self) -> str:
        return f"{name_of(self.pt_scheduler_constructor).lstrip('_')}({super().kind()})"

    def _create(self, param: Tensor, name: str) -> Entry:
        entry = super()._create(param, name)
        # An entry is made for an update, so torch's warning about the order of calls never applies.
        entry.optimizer._opt_called = True
        entry.scheduler = self.pt_scheduler_constructor(entry.optimizer, **self.kwargs)
        return entry

    def _state_of(self, entry: Entry) -> dict[str, Any]:
        # Functions are code: the loading script supplies them again.
        schedule = {k: v for k, v in _scheduler(entry).state_dict().items() if not callable(v)}
        return {"scheduler": schedule, "optimizer": super()._state_of(entry)}

    def _restore(self, entry: Entry, state: dict[str, Any], tensors: bool) -> None:
        super()._restore(entry, state["optimizer"], tensors)
        _scheduler(entry).load_state_dict(dict(state["scheduler"]))  # Some pop keys.


def _scheduler(entry: Entry) -> LRScheduler:
    assert entry.scheduler is not None
    return entry.scheduler


def _sequence(
    optimizer: Optimizer, schedulers: Sequence[Constructor], **options: Any
) -> LRScheduler:
    return lr_scheduler.SequentialLR(optimizer, [make(optimizer) for make in schedulers], **options)


def _chain(optimizer: Optimizer, schedulers: Sequence[Constructor]) -> LRScheduler:
    return lr_scheduler.ChainedScheduler([make(optimizer) for make in schedulers], optimizer)


class NamedScheduler(PyroLRScheduler):
    """One particular scheduler, whose arguments come as a dict, as keywords, or both."""

    _constructor: ClassVar[Constructor]

    def __init__(
        self,
        optim_args: Mapping[str, Any] | None = None,
        clip_args: Options | None = None,
        **options: Any,
    ) -> None:
        if "optimizer" in options and not (
            isinstance(optim_args, Mapping) and "optim_args" in optim_args
        ):  # All keywords, so optim_args is the one that belongs to the optimizer.
            optim_args = {"optim_args": optim_args or {}}
        super().__init__(type(self)._constructor, merge_options(optim_args, options), clip_args)


class ConstantLR(NamedScheduler):
    """Follows ``torch.optim.lr_scheduler.ConstantLR``."""

    _constructor = lr_scheduler.ConstantLR


class CosineAnnealingLR(NamedScheduler):
    """Follows ``torch.optim.lr_scheduler.CosineAnnealingLR``."""

    _constructor = lr_scheduler.CosineAnnealingLR


class CosineAnnealingWarmRestarts(NamedScheduler):
    """Follows ``torch.optim.lr_scheduler.CosineAnnealingWarmRestarts``."""

    _constructor = lr_scheduler.CosineAnnealingWarmRestarts


class CyclicLR(NamedScheduler):
    """Follows ``torch.optim.lr_scheduler.CyclicLR``."""

    _constructor = lr_scheduler.CyclicLR


class ExponentialLR(NamedScheduler):
    """Follows ``torch.optim.lr_scheduler.ExponentialLR``."""

    _constructor = lr_scheduler.ExponentialLR


class LambdaLR(NamedScheduler):
    """Follows ``torch.optim.lr_scheduler.LambdaLR``."""

    _constructor = lr_scheduler.LambdaLR


class LinearLR(NamedScheduler):
    """Follows ``torch.optim.lr_scheduler.LinearLR``."""

    _constructor = lr_scheduler.LinearLR


class MultiStepLR(NamedScheduler):
    """Follows ``torch.optim.lr_scheduler.MultiStepLR``."""

    _constructor = lr_scheduler.MultiStepLR


class MultiplicativeLR(NamedScheduler):
    """Follows ``torch.optim.lr_scheduler.MultiplicativeLR``."""

    _constructor = lr_scheduler.MultiplicativeLR


class OneCycleLR(NamedScheduler):
    """Follows ``torch.optim.lr_scheduler.OneCycleLR``."""

    _constructor = lr_scheduler.OneCycleLR


class PolynomialLR(NamedScheduler):
    """Follows ``torch.optim.lr_scheduler.PolynomialLR``."""

    _constructor = lr_scheduler.PolynomialLR


class ReduceLROnPlateau(NamedScheduler):
    """Follows ``torch.optim.lr_scheduler.ReduceLROnPlateau``."""

    _constructor = lr_scheduler.ReduceLROnPlateau


class StepLR(NamedScheduler):
    """Follows ``torch.optim.lr_scheduler.StepLR``."""

    _constructor = lr_scheduler.StepLR


class ChainedScheduler(NamedScheduler):
    """Applies all of ``schedulers``, each a function from an optimizer to a torch scheduler."""

    _constructor = _chain


class SequentialLR(NamedScheduler):
    """Moves to the next of ``schedulers`` (as for ``ChainedScheduler``) at each milestone."""

    _constructor = _sequence
