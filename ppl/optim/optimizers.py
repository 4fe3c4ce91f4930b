"""Each of torch's optimizers, and Pyro's two, for parameters that appear as a program runs."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch

from ppl.optim import adagrad_rmsprop, clipped_adam
from ppl.optim.optim import Options, PyroOptim

_Given = TypeVar("_Given", bound=Options)


def merge_options(given: _Given | None, keywords: dict[str, Any]) -> _Given | dict[str, Any]:
    """Combines options given as one argument with those given as keywords."""
    if given is None:
        return keywords
    if not keywords:
        return given
    if not isinstance(given, Mapping):
        raise TypeError(f"Keywords {list(keywords)} can be combined only with a dict of options.")
    if twice := [name for name in keywords if name in given]:
        raise TypeError(f"Options {twice} were given both in the dict and as keywords.")
    return {**given, **keywords}


class NamedOptim(PyroOptim):
    """One particular optimizer: ``Adam({"lr": 0.01})``, ``Adam(lr=0.01)`` or ``Adam(function)``."""

    _constructor: ClassVar[Callable[..., torch.optim.Optimizer]]

    def __init__(
        self, optim_args: Options | None = None, clip_args: Options | None = None, **options: Any
    ) -> None:
        super().__init__(type(self)._constructor, merge_options(optim_args, options), clip_args)


class AdagradRMSProp(NamedOptim):
    """ADVI's step size. See :class:`ppl.optim.adagrad_rmsprop.AdagradRMSProp` for the options."""

    _constructor = adagrad_rmsprop.AdagradRMSProp


class ClippedAdam(NamedOptim):
    """Adam with clamping and decay. See :class:`ppl.optim.clipped_adam.ClippedAdam`."""

    _constructor = clipped_adam.ClippedAdam


class ASGD(NamedOptim):
    """Follows ``torch.optim.ASGD``."""

    _constructor = torch.optim.ASGD


class Adadelta(NamedOptim):
    """Follows ``torch.optim.Adadelta``."""

    _constructor = torch.optim.Adadelta


class Adafactor(NamedOptim):
    """Follows ``torch.optim.Adafactor``."""

    _constructor = torch.optim.Adafactor


class Adagrad(NamedOptim):
    """Follows ``torch.optim.Adagrad``."""

    _constructor = torch.optim.Adagrad


class Adam(NamedOptim):
    """Follows ``torch.optim.Adam``."""

    _constructor = torch.optim.Adam


class AdamW(NamedOptim):
    """Follows ``torch.optim.AdamW``."""

    _constructor = torch.optim.AdamW


class Adamax(NamedOptim):
    """Follows ``torch.optim.Adamax``."""

    _constructor = torch.optim.Adamax


class Muon(NamedOptim):
    """Follows ``torch.optim.Muon``."""

    _constructor = torch.optim.Muon


class NAdam(NamedOptim):
    """Follows ``torch.optim.NAdam``."""

    _constructor = torch.optim.NAdam


class RAdam(NamedOptim):
    """Follows ``torch.optim.RAdam``."""

    _constructor = torch.optim.RAdam


class RMSprop(NamedOptim):
    """Follows ``torch.optim.RMSprop``."""

    _constructor = torch.optim.RMSprop


class Rprop(NamedOptim):
    """Follows ``torch.optim.Rprop``."""

    _constructor = torch.optim.Rprop


class SGD(NamedOptim):
    """Follows ``torch.optim.SGD``."""

    _constructor = torch.optim.SGD


class SparseAdam(NamedOptim):
    """Follows ``torch.optim.SparseAdam``."""

    _constructor = torch.optim.SparseAdam
