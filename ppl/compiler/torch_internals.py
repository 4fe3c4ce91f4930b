"""Every private name of torch that the compiler depends on."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = [
    "DispatchMode",
    "OpOverload",
    "OpOverloadPacket",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
]

_NOTHING = nullcontext()
bump_versions = torch._C._increment_version  # Tells autograd that tensors have been written to.
without_subclasses = torch._C.DisableTorchFunctionSubclass
# The attributes that Tensor.register_hook and register_post_accumulate_grad_hook fill.
GRADIENT_HOOKS, ACCUMULATION_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not spend two seconds importing ``torch._dynamo``."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def dispatch_modes() -> list[TorchDispatchMode]:
    """The dispatch modes active in this thread."""
    return _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else []


def is_transformed() -> bool:
    """Whether a mode, forward-mode AD or a ``torch.func`` transform needs to see each operator."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.is_anomaly_enabled()
        or forward_ad._current_level >= 0
        or (torch._C._len_torch_function_stack() and not all(map(_selects_cpu, function_modes())))
    )


def _selects_cpu(mode: object) -> bool:
    return isinstance(mode, DeviceContext) and mode.device.type == "cpu"


def module_hooks() -> list[object]:
    """The tables of the hooks that apply to every ``nn.Module``."""
    names = vars(torch.nn.modules.module)
    return [
        names[f"_global_{way}_{when}hooks"]
        for way in ("forward", "backward")
        for when in ("", "pre_")
    ]


def registries() -> list[dict[Any, Any]]:
    """The tables in which ``torch.distributions`` looks up functions that users may add."""
    td = torch.distributions
    return [td.kl._KL_REGISTRY, td.biject_to._registry, td.transform_to._registry]


def validates_distributions() -> bool:
    return torch.distributions.Distribution._validate_args


without_function_modes = torch._C.DisableTorchFunction


def without_dispatch_modes() -> AbstractContextManager[None]:
    """Hides a block from dispatch modes. Being C code, it cannot be cut in half by Ctrl-C."""
    return torch._C._DisableTorchDispatch() if torch._C._len_torch_dispatch_stack() else _NOTHING


@contextmanager
def keeping_mode_stacks() -> Iterator[None]:
    """Removes the modes that Ctrl-C has left on torch's stacks in the block."""
    functions, dispatches = len(function_modes()), torch._C._len_torch_dispatch_stack()
    try:
        yield
    finally:
        while torch._C._len_torch_function_stack() > functions:
            torch._C._pop_torch_function_stack()
        while torch._C._len_torch_dispatch_stack() > dispatches:
            torch._C._pop_torch_dispatch_stack(None)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is just strided numbers in main memory."""
    return (
        tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and torch._C._has_storage(tensor)
    )


class Traits(NamedTuple):
    """What an operator's schema and tags say of it. Torch is slow to look these up."""

    is_inert: bool  # It neither reads nor makes numbers.
    is_view: bool
    reshapes_in_place: bool
    is_random: bool
    has_dynamic_shape: bool


@cache
def traits(op: OpOverload) -> Traits:
    tags, aten = op.tags, torch.ops.aten
    return Traits(
        op.namespace == "profiler" or op is aten.promote_types.default,
        op.is_view or torch.Tag.inplace_view in tags,
        torch.Tag.inplace_view in tags,
        torch.Tag.nondeterministic_seeded in tags,
        # A recording has no masks as indices.
        torch.Tag.dynamic_output_shape in tags and op is not aten.index.Tensor,
    )


@cache
def _written_positions(op: OpOverload) -> list[tuple[int, str]]:
    arguments = op._schema.arguments
    if op is torch.ops.aten.native_batch_norm.default:  # Its schema hides these writes.
        return [(3, "running_mean"), (4, "running_var")]
    return [
        (position, argument.name)
        for position, argument in enumerate(arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator writes to."""
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in _written_positions(op)]


def watch_layouts(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that its arguments have the type, dtype, layout and requires_grad of these.

    It also fails under other thread-local modes than the present ones, such as inference mode.
    """
    make_guards: Any = torch._C._dynamo.guards.TensorGuards  # Its type stub is wrong.
    guards = make_guards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    )
    check: Callable[..., bool] = guards.check
    return check


@cache
def parallel_for_address() -> int | None:
    """The C entry to torch's thread pool, or None if this build has none.

    A pool of our own would compete with torch's workers, which spin after each operator.
    """
    for path in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*"):
        try:
            return ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, ctypes.c_void_p).value
        except (OSError, AttributeError):
            continue
    return None
