"""A model's log density over its flat unconstrained latents: one program, for many points."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.compiler import CompileError
from ppl.compiler.run.function import CompiledFunction
from ppl.compiler.run.variant import Variant
from ppl.infer.autoguide import AutoContinuous
from ppl.infer.density.initialization import InitFn
from ppl.infer.density.target import is_out_of_bounds
from ppl.infer.posterior.structure import Model
from ppl.infer.tracing.draws import Values
from ppl.workflow.guide import no_guide
from ppl.workflow.problem import Problem

_REJECTIONS_TO_CONFIRM = 20


class Pinned(AutoContinuous):
    """A guide that stands at ``position``. Its layout is that of every joint autoguide."""

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self.position = self._init_loc().requires_grad_()

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.position

    def constrain(self, flat: Tensor, args: tuple, kwargs: dict[str, Any]) -> Values:
        return self._constrain(self._split(flat), args, kwargs)

    def flatten(self, draws: Values) -> Tensor | None:
        """Stacked draws as rows of positions; None if a support depends on other values."""
        if self._has_moving_support() or any(x.name not in draws for x in self._latents):
            return None
        free = [
            draws[x.name] if x.transform is None else x.transform.inv(draws[x.name])
            for x in self._latents
        ]
        return torch.cat([values.reshape(len(values), -1) for values in free], -1)


class Density(CompiledFunction):
    """The log density on all the data, with discrete sites summed out.

    Gradients are by the position, and then by the entries of the parameters in ``leaves``.
    """

    def __init__(self, problem: Problem, leaves: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.problem, self.leaves = problem, list(leaves)
        self._model, self._elbo = problem.on_all_rows(problem.model), problem.elbo()
        self.space: Pinned | None = None
        self._guide: Model = no_guide
        self._position = torch.zeros(0, requires_grad=True)
        if problem.structure.size("latent"):
            self._guide = self.space = Pinned(self._model, problem.start)
            self.space._prepare(problem.args, problem.kwargs)
            self._position = self.space.position
        self.origin = _as_array(self._position).copy()
        self._confirmed = 0  # Points that the program has rejected and the model has too.
        self._branches = False
        first, second = self((), {}, False), self((), {}, False)
        #: Whether the model draws numbers of its own, as dropout does.
        self.is_random = not torch.allclose(first[0], second[0], 1e-6, 0, equal_nan=True)

    def context(self) -> list[object]:
        problem = self.problem
        return [self._model, self._guide, problem.args, problem.kwargs]

    def function(self, /, *args: Any, **kwargs: Any) -> Tensor:
        problem, inputs = self.problem, [self._position, *self.leaves]
        with torch.enable_grad():
            loss = self._elbo.differentiable_loss(
                self._model, self._guide, *problem.args, **problem.kwargs
            )
            slopes = [torch.zeros_like(x) for x in inputs]
            if loss.requires_grad:
                slopes = [*torch.autograd.grad(loss, inputs, materialize_grads=True)]
        return -torch.cat([x.detach().reshape(-1) for x in (loss, *slopes)])

    def affordable(self, seconds: float, least: int, most: int) -> int:
        """How many points take about so long. It counts work, as a clock would spoil seeding."""
        variant = self._variant()
        if variant is None:
            each = 3e-3 + 2e-8 * self.problem.structure.size()
        else:
            each = 1e-5 + 2e-10 * sum(storage.size for storage in variant.tape.storages)
        return int(min(max(seconds / each, least), most))

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density and gradient at each row; -inf and 0 where the model is undefined."""
        variant, snapshot, target = self._variant(), self._snapshot, self._position.detach()
        results: list[Any] = []
        for row in torch.from_numpy(positions).to(target):
            target.copy_(row)
            committed, result = variant.call(snapshot) if variant and snapshot else (False, None)
            results.append(result if committed else self._eagerly(variant is not None))
        table = _as_array(torch.stack(results))
        undefined = ~np.isfinite(table).all(-1)
        table[undefined] = 0
        table[undefined, 0] = -math.inf
        return table[:, 0], table[:, 1:]

    def _variant(self) -> Variant | None:
        if self._branches or not self.report.compilations:
            return None
        try:
            if not (variants := self.prepare((), {}).variants):  # The store is a new scope's.
                self._position.detach().copy_(torch.from_numpy(self.origin))
                self((), {}, False)
                variants = self.prepare((), {}).variants
        except CompileError:
            return None
        return variants[0] if variants else None

    def _eagerly(self, was_rejected: bool) -> Tensor:
        """A program rejects a point at which the model raises, or at which it branches anew."""
        if not was_rejected or self._branches or self._confirmed < _REJECTIONS_TO_CONFIRM:
            try:
                with warnings.catch_warnings(action="ignore"):
                    result = self.function()
            except (ValueError, RuntimeError) as error:
                if not is_out_of_bounds(error):
                    raise
            else:
                if result.isfinite().all():
                    self._branches |= was_rejected
                    return result
            self._confirmed += was_rejected
        size = 1 + sum(x.numel() for x in (self._position, *self.leaves))
        return self._position.new_full((size,), math.nan)

    def position_by(self, strategy: InitFn) -> np.ndarray:
        """The position at which a strategy of the autoguides would start."""
        if self.space is None:
            return self.origin
        other = Pinned(self._model, strategy)
        try:
            other._prepare(self.problem.args, self.problem.kwargs)
        except (ValueError, RuntimeError):  # A vague prior's draw may overflow.
            return self.origin
        return _as_array(other.position)

    def get_params(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(_as_array(leaf).ravel() for leaf in self.leaves)])

    def set_params(self, values: np.ndarray) -> None:
        if self.leaves:
            pieces = torch.from_numpy(values).split([leaf.numel() for leaf in self.leaves])
            for leaf, piece in zip(self.leaves, pieces, strict=True):
                leaf.detach().copy_(piece.reshape(leaf.shape))


def _as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()
