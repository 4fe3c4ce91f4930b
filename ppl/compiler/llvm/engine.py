"""Turns LLVM IR into machine code for this processor."""

import re
import threading
import weakref
from functools import cache, lru_cache

import llvmlite.binding as llvm

from ppl.compiler.errors import CompileError

_LLVM = llvm.llvm_version_info[0]
#: Whether a vector of equal constants can be written as ``splat (...)``.
HAS_SPLAT = _LLVM >= 18

_DECLARED = re.compile(r"^declare .*? @([\w.]+)\(", re.MULTILINE)
_LOCK = threading.Lock()


@cache
def _host() -> tuple[str, str]:
    """The processor's name and features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some platforms cannot list them; the name then implies them.
        features = ""
    return llvm.get_host_cpu_name(), features


def vector_bytes() -> int:
    """The size of vector to write. Two narrow registers at a time hide some latency."""
    return 64 if "+avx512f" in _host()[1] else 32


def is_x86() -> bool:
    return llvm.get_process_triple().startswith("x86_64")


def new_context() -> llvm.ContextRef:
    """A context whose pointers have no element type."""
    if _LLVM > 15:
        return llvm.create_context()
    # llvmlite 0.44 has a switch for this, but it is global, and Numba needs it off.
    return llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))


def c_functions(text: str) -> set[str]:
    """The functions of the C library that a module's machine code may call."""
    names = {"fmod", "fmodf"} if " = frem " in text else set()
    for name in _DECLARED.findall(text):
        if not name.startswith("llvm."):
            names.add(name)
        elif (rounding := name.split(".")[1]) in ("floor", "ceil", "trunc", "rint"):
            names.add(rounding + "f" * name.endswith("f32"))  # Old processors have no instruction.
    return names


def _close(*resources: llvm.ffi.ObjectRef) -> None:
    for resource in resources:
        resource.close()


class MachineCode:
    """A compiled module. Its memory is released with it."""

    def __init__(self, text: str) -> None:
        name, features = _host()
        with _LOCK:
            target = llvm.Target.from_triple(llvm.get_process_triple())
            machine = target.create_target_machine(cpu=name, features=features, opt=1, jit=True)
            # A context keeps every constant and type that it has seen, so none is shared.
            context = new_context()
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text, context), machine)
            # The engine points into the context, and the collector would free them in any order.
            # At exit, a daemon thread may still be running the code.
            weakref.finalize(self, _close, self._engine, context).atexit = False
            # LLVM would link a call of a missing function to address 0.
            if missing := sorted(x for x in c_functions(text) if not llvm.address_of_symbol(x)):
                raise CompileError(f"this platform's C library lacks {', '.join(missing)}")
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        """Where a function starts."""
        return int(self._engine.get_function_address(name))


@lru_cache(maxsize=16)
def compile_module(text: str) -> MachineCode:
    """Compiles a module, or finds it among the last few."""
    return MachineCode(text)
