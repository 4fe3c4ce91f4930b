"""Every private name of torch that the compiler depends on.

A release of torch may lack any of them. The name then joins ``MISSING``, which keeps everything
eager, and a stand-in lets ppl be imported.
"""

import ctypes
import pkgutil
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ppl import settings

__all__ = ["DispatchMode", "OpOverload", "OpOverloadPacket"]

MISSING: list[str] = []


def _find(name: str, stand_in: object = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        MISSING.append(name.replace(":", "."))
        return stand_in


if TYPE_CHECKING:
    from torch._ops import OpOverload, OpOverloadPacket
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    OpOverload = _find("torch._ops:OpOverload", object)
    OpOverloadPacket = _find("torch._ops:OpOverloadPacket", object)
    TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", object)

tree_flatten = _find("torch.utils._pytree:tree_flatten")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
tree_unflatten = _find("torch.utils._pytree:tree_unflatten")
bump_versions = _find("torch:_C._increment_version")  # Tells autograd of writes to tensors.
without_subclasses = _find("torch:_C.DisableTorchFunctionSubclass")
without_function_modes = _find("torch:_C.DisableTorchFunction")
_without_dispatch = _find("torch:_C._DisableTorchDispatch")
_function_modes = _find("torch.overrides:_get_current_function_mode_stack")
_dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
_count_function_modes = _find("torch:_C._len_torch_function_stack")
_count_dispatch_modes = _find("torch:_C._len_torch_dispatch_stack", int)
_pop_function_mode = _find("torch:_C._pop_torch_function_stack")
_pop_dispatch_mode = _find("torch:_C._pop_torch_dispatch_stack")
_push_function_mode = _find("torch:_C._push_on_torch_function_stack")
_push_dispatch_mode = _find("torch:_C._push_on_torch_dispatch_stack")
_is_under_functorch = _find("torch:_C._are_functorch_transforms_active")
_has_storage = _find("torch:_C._has_storage")
_TensorGuards = _find("torch:_C._dynamo.guards.TensorGuards")
_DeviceContext = _find("torch.utils._device:DeviceContext")
_MODULE_HOOKS = [
    _find(f"torch.nn.modules.module:_global_{way}_{when}hooks")
    for way in ("forward", "backward")
    for when in ("", "pre_")
]
_REGISTRIES = [
    _find(f"torch.distributions:{table}")
    for table in ("kl._KL_REGISTRY", "biject_to._registry", "transform_to._registry")
]
# The attributes that Tensor.register_hook and register_post_accumulate_grad_hook fill.
GRADIENT_HOOKS, ACCUMULATION_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
for _name in (  # These are read where they are used.
    f"Tensor.{GRADIENT_HOOKS}",
    f"Tensor.{ACCUMULATION_HOOKS}",
    "autograd.forward_ad._current_level",
    "distributions.Distribution._validate_args",
    "ops.aten.add.Tensor._schema",
    "ops.aten._local_scalar_dense",
):
    _find(f"torch:{_name}")

_NOTHING = nullcontext()


class _Operators:
    """``torch.ops.aten``, in which an operator that this release lacks matches no other."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.ops.aten, name, None) or AbsentOperator()


class AbsentOperator:
    def __getattr__(self, overload: str) -> "AbsentOperator":
        return self


any_aten: Any = _Operators()


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not spend two seconds importing ``torch._dynamo``."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def dispatch_modes() -> list[TorchDispatchMode]:
    """The dispatch modes active in this thread."""
    return _dispatch_modes() if _count_dispatch_modes() else []


def is_transformed() -> bool:
    """Whether a mode, forward-mode AD or a ``torch.func`` transform needs to see each operator."""
    return not MISSING and bool(
        _count_dispatch_modes()
        or _is_under_functorch()
        or torch.is_anomaly_enabled()
        or forward_ad._current_level >= 0
        or (_count_function_modes() and not all(map(_selects_cpu, _function_modes())))
    )


def has_other_derivatives() -> bool:
    """Whether forward-mode AD or a ``torch.func`` transform is active."""
    return bool(MISSING or _is_under_functorch() or forward_ad._current_level >= 0)


@contextmanager
def modes_set_aside() -> Iterator[None]:
    """Hides a block from all modes, while it may enter some of its own."""
    functions = [_pop_function_mode() for _ in range(_count_function_modes())]
    dispatches = [_pop_dispatch_mode(None) for _ in range(_count_dispatch_modes())]
    try:
        yield
    finally:
        for mode in reversed(dispatches):
            _push_dispatch_mode(mode)
        for mode in reversed(functions):
            _push_function_mode(mode)


def _selects_cpu(mode: Any) -> bool:
    return isinstance(mode, _DeviceContext) and mode.device.type == "cpu"


def module_hooks() -> list[object]:
    """The tables of the hooks that apply to every ``nn.Module``."""
    return _MODULE_HOOKS


def registries() -> list[dict[Any, Any]]:
    """The tables in which ``torch.distributions`` looks up functions that users may add."""
    return _REGISTRIES


def validates_distributions() -> bool:
    return torch.distributions.Distribution._validate_args


@cache
def past_overrides(function: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that does not hand itself to a mode first.

    It does the work of ``torch.overrides.redispatch_function``, which torch 2.11 lacks.
    """
    tests = [name for name in function.__code__.co_names if name.startswith("has_torch_function")]
    space = function.__globals__ | dict.fromkeys(tests, lambda *_: False)
    copy = types.FunctionType(
        function.__code__, space, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def without_dispatch_modes() -> AbstractContextManager[None]:
    """Hides a block from dispatch modes. Being C code, it cannot be cut in half by Ctrl-C."""
    return _without_dispatch() if _count_dispatch_modes() else _NOTHING


@contextmanager
def keeping_mode_stacks() -> Iterator[None]:
    """Removes the modes that Ctrl-C has left on torch's stacks in the block."""
    functions, dispatches = _count_function_modes(), _count_dispatch_modes()
    try:
        yield
    finally:
        while _count_function_modes() > functions:
            _pop_function_mode()
        while _count_dispatch_modes() > dispatches:
            _pop_dispatch_mode(None)


def mark_static_address(tensor: Tensor) -> None:
    """Tells torch's compiler that a tensor stays where it is from call to call."""
    import torch._dynamo  # It takes a second.

    torch._dynamo.mark_static_address(tensor, guard=False)


def is_in_reach(tensor: Tensor) -> bool:
    """Whether the chosen back end serves the tensor's device."""
    return tensor.is_cpu or (settings.backend() != "native" and not tensor.is_meta)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is just strided numbers, within the back end's reach."""
    return (
        is_in_reach(tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and _has_storage(tensor)
    )


class Traits(NamedTuple):
    """What an operator's schema and tags say of it. Torch is slow to look these up."""

    is_inert: bool  # It neither reads nor makes numbers.
    is_view: bool
    reshapes_in_place: bool
    is_random: bool
    has_dynamic_shape: bool
    is_foreach: bool
    is_pointwise: (
        bool  # And it only reads its arguments, draws nothing, and makes one dense tensor.
    )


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
        "._foreach_" in str(op),
        torch.Tag.pointwise in tags
        and torch.Tag.nondeterministic_seeded not in tags
        and not (op._schema.is_mutable or op.is_view)
        and [str(x.type) for x in op._schema.returns] == ["Tensor"],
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
    guards = _TensorGuards(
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
