"""Copies of whole objects in another dtype or on another device."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_Object = TypeVar("_Object")


class _Converting(TorchFunctionMode):
    def __init__(self, args: tuple, kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs

    def convert(self, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() or tensor.is_complex():
            return tensor.to(*self.args, **self.kwargs)
        return tensor.to(tensor.new_empty(0).to(*self.args, **self.kwargs).device)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return self.convert(args[0].clone())
        return func(*args, **(kwargs or {}))


def deep_to(obj: _Object, *args: Any, **kwargs: Any) -> _Object:
    """A deep copy of ``obj``, with ``.to(*args, **kwargs)`` applied to every tensor in it.

    As in ``torch.nn.Module.to``, integers and bools keep their dtype.
    """
    copies: dict[int, Any] = {}
    with _Converting(args, kwargs) as mode:
        new = copy.deepcopy(obj, copies)
    for each in copies.values():
        if isinstance(each, nn.Parameter):  # These copy themselves, unseen by the mode.
            each.data = mode.convert(each.data)
    return new
