"""The memory that exists before a call."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from ppl.compiler.ir.layout import Layout


class Region(NamedTuple):
    """The bytes of an existing storage that a call may use, and the name it knows them by."""

    source: Hashable
    storage: UntypedStorage
    start: int
    stop: int

    @property
    def address(self) -> int:
        return self.storage.data_ptr() + self.start


def byte_range(tensor: Tensor) -> tuple[int, int]:
    """Where in its storage a tensor starts, and where its last element ends."""
    width = tensor.element_size()
    start = int(tensor.storage_offset()) * width
    return start, start + Layout(tensor.shape, tensor.stride(), 0).extent * width


def find_regions(tensors: Sequence[Tensor]) -> list[Region]:
    """Each tensor's region: one for each storage, just wide enough for all its tensors."""
    regions: dict[int, Region] = {}
    for tensor in tensors:
        storage, (start, stop) = tensor.untyped_storage(), byte_range(tensor)
        old = regions.get(id(storage), Region(("state", len(regions)), storage, start, stop))
        regions[id(storage)] = old._replace(start=min(old.start, start), stop=max(old.stop, stop))
    return [regions[id(tensor.untyped_storage())] for tensor in tensors]
