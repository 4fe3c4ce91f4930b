"""The one vector that ranks sum at each step: gradients, loss and a few signals."""

import math
import zlib
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ppl.compiler.state.walk import Opaque
from ppl.infer.svi.stepper import Evaluation
from ppl.infer.tracing.sites import is_subsampled
from ppl.optim.rules import real_dense

_CHECKSUM_BITS = 16


class SumOverflow(Exception):
    """The ranks' shares are finite, but their sum is not."""


def batch_plate(evaluation: Evaluation) -> tuple[str, int] | None:
    """The name and declared size of the one plate that scales a minibatch of data up, if any."""
    sites = (site for site in evaluation.capture.sites if site["is_observed"])
    frames = (frame for site in sites for frame in site["cond_indep_stack"])
    plates = {(frame.name, frame.full_size) for frame in frames if is_subsampled(frame)}
    return plates.pop() if len(plates) == 1 else None


class Totals(NamedTuple):
    """The short end of a summed vector."""

    used: bytes  # Whether any rank had a gradient, for each parameter.
    loss: list[float]  # The average; empty if no rank had a batch.
    alarm: bool  # Whether some rank has more to say.
    drifted: bool  # Whether the ranks' checksums differ.


class FlatGradient(Opaque):
    """Holds the weighted gradients of ``leaves``, a flag for each, the weighted loss, the weight,
    an alarm and the bits of a checksum. A rank weighs as much as its share of ``plate``'s rows.
    """

    def __init__(
        self, names: dict[Tensor, str], loss: Tensor, plate: tuple[str, int] | None, ranks: int
    ) -> None:
        self.names, self.leaves, self.loss_shape = names, list(names), loss.shape
        self._plate, self._ranks = plate, ranks
        real = [real_dense(leaf.detach()) for leaf in self.leaves] or [loss]
        self._sizes = [part.numel() for part in real[: len(names)]]
        dtype = reduce(torch.promote_types, [part.dtype for part in real], torch.float32)
        grads, results = sum(self._sizes), len(names) + loss.numel() + 1
        vector = real[0].new_zeros(grads + results + 1 + _CHECKSUM_BITS, dtype=dtype)
        self.posted = vector[: grads + results]
        tail, self._signals = vector[grads:], vector[grads + results :]
        # With caches cold after a gradient, each call into torch costs tens of microseconds.
        self._read_tail = (tail.numpy().data if tail.is_cpu else tail).tolist
        self._vector = vector
        self.is_on_cpu = all(tensor.is_cpu for tensor in (loss, *self.leaves))

    def recorded_parts(self) -> Iterable[object]:
        return self.posted, self._plate, *self.leaves

    def covers(self, evaluation: Evaluation) -> bool:
        """Whether there is a place for all of ``evaluation``."""
        known = evaluation.capture.names.keys() <= self.names.keys()
        return known and evaluation.loss.shape == self.loss_shape

    def post(self, evaluation: Evaluation) -> None:
        """Writes this rank's share."""
        found, posted = dict(zip(evaluation.params, evaluation.grads, strict=True)), self.posted
        parts = [
            real_dense(found[leaf]) if leaf in found else posted.new_zeros(size)
            for leaf, size in zip(self.leaves, self._sizes, strict=True)
        ]
        parts += [posted.new_tensor([leaf in found for leaf in self.leaves])]
        parts += [evaluation.loss, posted.new_ones(1)]
        with torch.no_grad():
            flat = torch.cat([part.reshape(-1).to(posted) for part in parts])
            posted.copy_(flat * self._weight(evaluation))

    def _weight(self, evaluation: Evaluation) -> float:
        for site in evaluation.capture.sites:
            if self._plate is not None and site["name"] == self._plate[0]:
                return len(site["value"]) / self._plate[1]
        return 1.0

    def exchange(self, alarm: bool, checksum: int = 0) -> Totals:
        """The all-reduce."""
        if alarm or checksum:
            bits = [checksum >> bit & 1 for bit in range(_CHECKSUM_BITS)]
            self._signals.copy_(self._signals.new_tensor([alarm, *bits]))
        torch.distributed.all_reduce(self._vector)
        tail, count = self._read_tail(), len(self.leaves)
        *loss, weight, alarms = tail[count:-_CHECKSUM_BITS]
        bits = tail[-_CHECKSUM_BITS:]
        drifted = False
        if alarms or any(bits):
            self._signals.zero_()
            drifted = not {0, self._ranks}.issuperset(bits)
        average = [part / weight for part in loss] if weight else []
        return Totals(bytes(map(bool, tail[:count])), average, alarms > 0, drifted)

    def require_finite(self) -> None:
        """Raises :class:`SumOverflow`, by a test that becomes a guard of compiled code."""
        if not (self.posted.abs() < math.inf).all():
            raise SumOverflow

    def averages(self, used: bytes) -> tuple[list[Tensor], list[Tensor]]:
        """After an exchange, the ``used`` leaves and their average gradients."""
        parts = (self.posted[: sum(self._sizes)] / self.posted[-1]).split(self._sizes)
        chosen = [(x, part) for x, part, use in zip(self.leaves, parts, used, strict=True) if use]
        return [leaf for leaf, _ in chosen], [_shaped_like(leaf, part) for leaf, part in chosen]

    def checksum(self) -> int:
        """Of the parameters' present values."""
        crc = 0
        for leaf in self.leaves:
            flat = leaf.detach().cpu().contiguous().view(-1)
            crc = zlib.crc32(flat.view(torch.uint8).numpy().data, crc) if len(flat) else crc
        return crc


def _shaped_like(leaf: Tensor, part: Tensor) -> Tensor:
    if leaf.is_complex():
        part = torch.complex(part[0::2], part[1::2])
    return part.view(leaf.shape).to(leaf)
