"""A device that keeps its numbers in main memory but has a GPU's rules.

As on CUDA, its tensors do not mix with the CPU's and have no ``numpy()``, and it has a generator
of its own. With ``rules.has_float64`` off it is like Apple's MPS. ``rules.waits`` counts the times
that the host would wait for it. Importing this module changes torch for the whole process.
"""

import ctypes
import functools
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils import backend_registration, dlpack
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
# The count is a tensor, as ppl's compiler would take a changing number for the program's state.
rules = SimpleNamespace(has_float64=True, waits=torch.tensor(0), generator=torch.Generator())


class _Module(backend_registration._DummyBackendModule):
    def manual_seed_all(self, seed):
        rules.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return rules.generator.get_state()

    def set_rng_state(self, state, device=None):
        rules.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16]


backend_registration._setup_privateuseone_for_python_backend("emulated", _Module())
DEVICE, _HOST = torch.device("emulated", 0), torch.device("cpu")
torch.autograd.set_multithreading_enabled(False)

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_EXTENSION_DEVICE = 12
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COPYING = {"copy_", "_to_copy"}
_WAITING = {"_local_scalar_dense", "equal", "_linalg_check_errors"}
# These take a tensor of no dimensions from the CPU, as the elementwise operators do.
_TAKING_SCALARS = {"fill_", "masked_fill_", "index_fill_", "normal"}


def _to_device(tensor):
    """The same memory as a tensor of the device, by way of a DLPack record that says so."""
    if tensor.dtype in (torch.float64, torch.complex128) and not rules.has_float64:
        raise TypeError("Cannot convert a tensor to float64, which this device does not support.")
    memory = tensor.untyped_storage()
    flat = torch.empty(0, dtype=torch.uint8, device=_HOST)
    flat = flat.set_(memory) if memory.nbytes() else flat.new_empty(16)
    capsule = dlpack.to_dlpack(flat)
    address = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(address)[:] = _DLPACK_EXTENSION_DEVICE, 0
    moved = torch._C._from_dlpack(capsule)
    moved = moved[: len(moved) - len(moved) % tensor.element_size()].view(tensor.dtype)
    return moved.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _to_host(tensor):
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_HOST)
    memory = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), _HOST, memory.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=_HOST)
    return empty.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_here(item):
    return isinstance(item, Tensor) and item.device.type == DEVICE.type


def _mixes_devices(op, args, tensors):
    strangers = [x for x in tensors if not _is_here(x) and not x._is_zerotensor()]
    if op._opname in _COPYING or not strangers:
        return False
    if op._opname in _INDEXING:
        return not _is_here(args[0]) or any(not _is_here(x) and x.dim() for x in args[2:3])
    written = args[0] if op._schema.is_mutable else None
    is_elementwise = torch.Tag.pointwise in op.tags or "_foreach_" in op.name()
    return (
        any(x.dim() for x in strangers)
        or (isinstance(written, Tensor) and not _is_here(written))
        or not (is_elementwise or op._opname in _TAKING_SCALARS)
    )


def _run(op, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if _mixes_devices(op, args, tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    stays = (kwargs.get("device") or DEVICE).type == DEVICE.type
    if op._opname == "copy_":
        stays = _is_here(args[0])
    has_mask = any(x.dtype == torch.bool for x in tensors[1:])
    is_dynamic = torch.Tag.dynamic_output_shape in op.tags and (op._opname != "index" or has_mask)
    if not stays or is_dynamic or op._opname in _WAITING:
        rules.waits.add_(1)
    aliases = {id(x): _to_host(x) for x in tensors if _is_here(x)}
    host_args, host_kwargs = tree_map(lambda x: aliases.get(id(x), x), (args, kwargs))
    if host_kwargs.get("device") is not None:
        host_kwargs["device"] = _HOST
    if torch.Tag.nondeterministic_seeded in op.tags and stays:
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            torch.set_rng_state(rules.generator.get_state())
            result = op(*host_args, **host_kwargs)
            rules.generator.set_state(torch.get_rng_state())
    else:
        result = op(*host_args, **host_kwargs)
    originals = {id(aliases.get(id(x), x)): x for x in tensors}

    def bring_back(item):
        if not isinstance(item, Tensor):
            return item
        if id(item) not in originals:
            return _to_device(item) if stays else item
        if (original := originals[id(item)]).shape != item.shape:  # An ``out=`` has grown.
            original.set_(_to_device(item))
        return original

    return tree_map(bring_back, result)


def _resize(tensor, size, memory_format=None):
    grown = tensor.new_empty(size)
    kept = min(grown.numel(), tensor.numel())
    grown.view(-1)[:kept] = tensor.reshape(-1)[:kept]
    return tensor.set_(grown)


def _register(library):
    """Views and ``set_`` touch no numbers, so the CPU's kernels serve them as they are."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    composites = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace != "aten" or not any(has_kernel(full_name, k) for k in ("CPU", *composites)):
            continue
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        if op is aten.resize_.default:
            library.impl(name, _resize, "PrivateUse1")
        elif op.is_view or torch.Tag.inplace_view in op.tags or packet in ("set_", "_unsafe_view"):
            if has_kernel(full_name, "CPU"):
                library.impl(name, functools.partial(op.redispatch, _CPU_KERNEL), "PrivateUse1")
        elif not has_kernel(full_name, "CompositeImplicitAutograd"):
            library.impl(name, functools.partial(_run, op), "PrivateUse1")


def _clone_storage(memory, clone=torch.UntypedStorage.clone):
    """Torch would ask the device's allocator, which cannot be written in Python."""
    if memory.device.type != DEVICE.type:
        return clone(memory)
    return torch.empty(0, dtype=torch.uint8, device=DEVICE).set_(memory).clone().untyped_storage()


_library = torch.library.Library("aten", "IMPL")
_register(_library)
torch.UntypedStorage.clone = _clone_storage
