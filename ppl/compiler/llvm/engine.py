"""Turns LLVM IR into machine code for this processor."""

import threading
from functools import cache, lru_cache

import llvmlite.binding as llvm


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


def has_slow_blas() -> bool:
    """Torch's BLAS is Intel's, which leaves part of an AMD processor idle."""
    return _host()[0].startswith("znver")


class MachineCode:
    """A compiled module. Its memory is released with it."""

    _lock = threading.Lock()

    def __init__(self, text: str) -> None:
        name, features = _host()
        with self._lock:
            target = llvm.Target.from_triple(llvm.get_process_triple())
            machine = target.create_target_machine(cpu=name, features=features, opt=1, jit=True)
            # A context keeps every constant and type that it has seen, so none is shared.
            self._context = llvm.create_context()
            module = llvm.parse_assembly(text, self._context)
            self._engine = llvm.create_mcjit_compiler(module, machine)
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        """Where a function starts."""
        return int(self._engine.get_function_address(name))

    def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()  # Before the context, which it points into.


@lru_cache(maxsize=16)
def compile_module(text: str) -> MachineCode:
    """Compiles a module, or finds it among the last few."""
    return MachineCode(text)
