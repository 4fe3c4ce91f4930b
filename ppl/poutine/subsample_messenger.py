"""Minibatches: a plate's index is a sample site, so that handlers can record and replay it."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.distributions.score_parts import ScoreParts
from ppl.ops.sampling import sample_indices
from ppl.poutine.indep_messenger import IndepMessenger
from ppl.poutine.labels import Labels, as_labels, positions
from ppl.poutine.observations import as_tensor
from ppl.poutine.runtime import Message, apply_stack, new_message

__all__ = ["SubsampleMessenger"]


class _Subsample:
    """The distribution of a plate's index. ``explicit`` says that the program gave the index."""

    has_rsample = False
    has_enumerate_support = False

    def __init__(
        self,
        size: int,
        subsample_size: int | None,
        device: torch.device | str | None = None,
        explicit: bool = False,
        labels: Labels | None = None,
    ) -> None:
        self.size = size
        self.subsample_size = subsample_size
        self.device = device
        self.explicit = explicit
        self.labels = labels
        self.whole_range: Tensor | None = None  # The draw, if it was all of range(size).

    def sample(self) -> Tensor:
        if self.subsample_size is not None and self.subsample_size < self.size:
            return sample_indices(self.size, self.subsample_size, self.device)
        self.whole_range = torch.arange(self.size, device=self.device)
        return self.whole_range

    __call__ = sample

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.zeros((), device=self.device)  # The plate's scale accounts for the draw.

    def score_parts(self, value: Tensor) -> ScoreParts:
        zero = self.log_prob(value)
        return ScoreParts(zero, zero, zero)


def share_index(source: Message, msg: Message) -> str | None:
    """Gives the plate site ``msg`` the index of ``source``, or says why the two cannot agree."""
    fn, index = msg["fn"], source["value"]
    if fn.size != source["fn"].size:
        return f"with sizes {source['fn'].size} and {fn.size}"
    if fn.labels is not None and source["fn"].labels not in (None, fn.labels):
        return "with different labels"
    if fn.subsample_size not in (None, len(index)):
        return f"with minibatches of {len(index)} and {fn.subsample_size} rows"
    if not fn.explicit:
        if fn.labels is not None and source["fn"].labels is None:  # A guide's plate needs none.
            source["fn"].labels = fn.labels
        msg["fn"], msg["value"], msg["done"] = source["fn"], index, True
    elif not _equal(index, msg["value"]):
        return "with an explicit subsample= that differs from the rows drawn first"
    return None


def _equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and bool((first == second.to(first.device)).all())
    return np.array_equal(first, second)


def _count(name: str, what: str, value: Any) -> int:
    try:
        count = (
            int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
        )
    except TypeError:
        raise TypeError(f"Plate {name!r} needs an integer {what}, but got {value!r}.") from None
    if count < 0:
        raise ValueError(f"Plate {name!r} got the negative {what} {count}.")
    return count


def _as_index(name: str, subsample: Any) -> Any:
    if hasattr(subsample, "__array__") or (
        isinstance(subsample, list | tuple | range) and all(map(np.isscalar, subsample))
    ):
        subsample = as_tensor(name, subsample)
    # Anything else with a length will do, such as the batch itself: it sets only the scale.
    if isinstance(subsample, Tensor) and (
        subsample.dim() == 0 or (subsample.dim() == 1 and subsample.dtype == torch.bool)
    ):
        raise ValueError(
            f"Plate {name!r} needs a vector of row numbers as subsample=, but got dtype "
            f"{subsample.dtype} and shape {tuple(subsample.shape)}. For a mask, pass "
            "mask.nonzero()[:, 0]; for a number of rows, use subsample_size=."
        )
    return subsample


class SubsampleMessenger(IndepMessenger):
    """An :class:`IndepMessenger` over a minibatch, which scales its sites up to the full size."""

    def __init__(
        self,
        name: str,
        size: int | None = None,
        subsample_size: int | None = None,
        subsample: Any = None,
        dim: int | None = None,
        use_cuda: bool | None = None,
        device: torch.device | str | None = None,
        *,
        labels: Iterable[Any] | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A plate's first argument is its name, but got {name!r}.")
        self.labels = None if labels is None else as_labels(labels, f"Plate {name!r}")
        if self.labels is not None:
            if size is not None and _count(name, "size", size) != len(self.labels):
                raise ValueError(
                    f"Plate {name!r} has size {size} but {len(self.labels)} labels. Leave the size "
                    "out, and the labels will set it."
                )
            size = len(self.labels)
        if use_cuda is not None and device is None:
            device = "cuda" if use_cuda else "cpu"
        super().__init__(name, -1 if size is None else _count(name, "size", size), dim, device)
        self.is_whole = True
        if size is not None:
            self._draw_index(subsample_size, subsample)
        elif subsample_size is not None or subsample is not None:
            raise ValueError(f"Plate {name!r} needs its full size in order to subsample.")

    def index(self, column: Iterable[Any]) -> Tensor:
        """The position among the plate's labels of each label in ``column``.

        A label that the plate lacks is an error.
        """
        if self.labels is None:
            raise ValueError(f"Plate {self.name!r} has no labels to look up. Give it labels=.")
        index = positions(column, self.labels, f"Plate {self.name!r}")
        return index if self.device is None else index.to(self.device)

    def _draw_index(self, count: int | None, subsample: Any) -> None:
        if count is not None:
            count = _count(self.name, "subsample_size", count)
        if subsample is not None:
            subsample = _as_index(self.name, subsample)
            if count not in (None, len(subsample)):
                raise ValueError(
                    f"Plate {self.name!r} got subsample_size={count} and a subsample of "
                    f"{len(subsample)} rows. Pass only one of them."
                )
        elif count is not None:
            count = min(count, self.size)
        fn = _Subsample(self.size, count, self.device, subsample is not None, self.labels)
        msg = new_message("sample", self.name, fn, value=subsample)
        apply_stack(msg)
        self._indices = msg["value"]
        self.is_whole = msg["value"] is msg["fn"].whole_range
        self.subsample_size = len(msg["value"])
        if self.subsample_size == 0 < self.size:
            raise ValueError(
                f"Plate {self.name!r} got an empty minibatch, which cannot stand for its "
                f"{self.size} rows. Skip empty batches."
            )

    def _positions(self) -> Iterable[int]:
        if self.is_whole:
            return range(self.size)
        return self.indices.tolist() if isinstance(self.indices, Tensor) else self.indices

    def _process_message(self, msg: Message) -> None:
        super()._process_message(msg)
        if self.subsample_size != self.size:
            msg["scale"] = msg["scale"] * (self.size / self.subsample_size)

    def _postprocess_message(self, msg: Message) -> None:
        if msg["type"] not in ("param", "subsample") or self.dim is None or self.size < 0:
            return
        event_dim, value = msg["kwargs"].get("event_dim"), msg["value"]
        if event_dim is None:
            return
        dim = self.dim - event_dim
        if value.dim() < -dim or value.shape[dim] == 1:
            return
        if value.shape[dim] != self.size:
            what = (
                f"Parameter {msg['name']!r}" if msg["type"] == "param" else "ppl.subsample's data"
            )
            raise ValueError(
                f"{what} has shape {tuple(value.shape)}, but with event_dim={event_dim}, plate "
                f"{self.name!r} needs size {self.size} or 1 at dim {dim}."
            )
        if not self.is_whole:
            msg["value"] = value.index_select(dim, self.indices.to(value.device))
            if hasattr(value, "unconstrained"):
                msg["value"].unconstrained = value.unconstrained
