"""Trainable tensors that get gradients from a step, but are not the step's to update."""

import warnings
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ppl.common.messages import listing
from ppl.infer.svi.step_diagnosis import is_finite
from ppl.params import get_param_store
from ppl.params.declarations import watch_declarations
from ppl.util import user_stacklevel

Note = Callable[[Sequence[Tensor]], None]


@cache
def _torch_optimizers() -> "weakref.WeakSet[torch.optim.Optimizer]":
    """Those that have stepped since the first call of this function."""
    seen: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
    register_optimizer_step_pre_hook(lambda optimizer, *_: seen.add(optimizer))
    return seen


class OutsideTensors:
    """Such a tensor is frozen by ``poutine.block``, trained by the user, or forgotten.

    A *survey* looks for them in one step. A program may take up a network late, so surveys go on,
    at ever longer intervals.
    """

    def __init__(self) -> None:
        self.next_survey = 0
        self.leaves: list[weakref.ref[Tensor]] = []
        self._undeclared: dict[int, int] = {}  # From the id of each to its version.
        self._reported: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return OutsideTensors, ()

    @property
    def want_gradients(self) -> bool:
        """Whether the user may be waiting for the ``grad`` that only an eager step leaves."""
        leaves = [x for ref in self.leaves if (x := ref()) is not None and x.requires_grad]
        if not leaves or any(id(leaf) in self._undeclared for leaf in leaves):
            return bool(leaves)
        groups = [group for found in list(_torch_optimizers()) for group in found.param_groups]
        trained = {id(param) for group in groups for param in group["params"]}
        return any(id(leaf) in trained for leaf in leaves)

    @contextmanager
    def survey(self, step: int) -> Iterator[Note]:
        """Watches one evaluation. Give the yielded function the outside leaves of its loss."""
        labels: dict[Tensor, str] = {}

        def label(module: torch.nn.Module, inputs: object) -> None:
            for name, param in module.named_parameters(type(module).__name__):
                labels[param] = name

        naming = register_module_forward_pre_hook(label) if self._undeclared else nullcontext()
        with watch_declarations() as declared, naming:
            yield lambda leaves: self._note(leaves, declared, labels, step)

    def drop_invalid_gradients(self) -> None:
        """Makes the user's own optimizer skip an update along with ours."""
        for ref in self.leaves:
            if (leaf := ref()) is not None and leaf.grad is not None and not is_finite(leaf.grad):
                leaf.grad = None

    def _note(
        self,
        leaves: Sequence[Tensor],
        declared: Container[str],
        labels: dict[Tensor, str],
        step: int,
    ) -> None:
        name_of, earlier = get_param_store().param_name, self._undeclared
        undeclared = [leaf for leaf in leaves if name_of(leaf) not in declared]
        self.leaves = [weakref.ref(leaf) for leaf in leaves]
        self._undeclared = {id(leaf): leaf._version for leaf in undeclared}
        if leaves:
            _torch_optimizers()
        is_repeat, self.next_survey = step < self.next_survey, 2 * step + 1
        # A tensor that is trained, by whatever means, has changed since the last survey.
        forgotten = [
            f"{labels.get(leaf, 'a tensor')} of shape {tuple(leaf.shape)}"
            if name_of(leaf) is None
            else f"{name_of(leaf)!r} (declared only outside the model and guide)"
            for leaf in undeclared
            if earlier.get(id(leaf)) == leaf._version and not is_repeat
        ]
        if forgotten := [label for label in forgotten if label not in self._reported]:
            self._reported.update(forgotten)
            warnings.warn(
                "The loss depends on trainable tensors that no optimizer has updated between two "
                f"steps: {listing(forgotten)}. Register a network with ppl.module(name, net) "
                "inside the model or guide, declare a tensor with ppl.param, or freeze it with "
                ".requires_grad_(False).",
                stacklevel=user_stacklevel(),
            )
