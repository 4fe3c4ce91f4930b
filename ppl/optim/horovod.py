"""Averages gradients over the ranks of Horovod."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from ppl.optim.lr_scheduler import PyroLRScheduler
from ppl.optim.optim import PyroOptim
from ppl.params import get_param_store

__all__ = ["HorovodOptimizer"]


class HorovodOptimizer(PyroOptim):
    """Averages each gradient over Horovod's ranks, and then updates as ``pyro_optim`` does.

    It has not been run with Horovod itself. ``SVI(..., distributed=True)`` is the tested way.

    :param horovod_kwargs: go to ``horovod.torch.allreduce``, such as ``op`` and ``compression``.
    """

    def __init__(self, pyro_optim: PyroOptim, **horovod_kwargs: Any) -> None:
        if isinstance(pyro_optim, PyroLRScheduler) or pyro_optim.needs_closure:
            kind = type(pyro_optim).__name__
            raise TypeError(f"HorovodOptimizer cannot wrap {kind}. Pass an optimizer such as Adam.")
        super().__init__(
            pyro_optim.pt_optim_constructor, pyro_optim.pt_optim_args, pyro_optim.pt_clip_args
        )
        self._options = horovod_kwargs

    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        allreduce, store = _allreduce(), get_param_store()
        # Every rank must reduce in the same order.
        leaves = sorted(dict.fromkeys(params), key=lambda leaf: store.param_name(leaf) or "")
        for leaf in leaves:
            if leaf.grad is not None:
                leaf.grad = allreduce(leaf.grad, name=store.param_name(leaf), **self._options)
        super().__call__(leaves, *args, **kwargs)


def _allreduce() -> Callable[..., Tensor]:
    try:
        return importlib.import_module("horovod.torch").allreduce
    except ImportError as error:
        raise ImportError(
            "HorovodOptimizer needs Horovod: pip install horovod. SVI(..., distributed=True) "
            "needs only torch."
        ) from error
