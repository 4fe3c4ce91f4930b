"""Machine code is linked safely and freed in order, and the IR suits other platforms too."""

import ctypes
import gc
import re

import llvmlite.binding as llvm
import pytest
import torch

from ppl.compiler import CompileError, jit
from ppl.compiler.cpu import driver
from ppl.compiler.llvm import engine
from ppl.compiler.llvm.engine import MachineCode, c_functions, new_context
from ppl.infer.mcmc.native import trajectory

PLATFORMS = {
    "Apple silicon": ("arm64-apple-darwin23.0.0", "apple-m1"),
    "Linux on Arm": ("aarch64-unknown-linux-gnu", "neoverse-n1"),
    "Windows": ("x86_64-pc-windows-msvc-elf", "haswell"),
    "Linux without AVX": ("x86_64-unknown-linux-gnu", "x86-64"),
}
# Code generation adds calls of these, which are there wherever LLVM runs.
IMPLIED = {"memcpy", "memmove", "memset", "bzero", "chkstk"}


def test_missing_function_is_an_error_and_not_a_crash():
    text = "declare float @no_such_function(float)\ndefine float @f(float %x) {\n"
    with pytest.raises(CompileError, match="C library lacks no_such_function"):
        MachineCode(text + "%y = call float @no_such_function(float %x)\nret float %y\n}")


def test_function_runs_eagerly_where_the_c_library_lacks_something(monkeypatch):
    find = llvm.address_of_symbol
    monkeypatch.setattr(llvm, "address_of_symbol", lambda x: None if x == "acoshf" else find(x))
    fast, x = jit(lambda x: (x + 1.25).acosh()), torch.rand(11)
    assert torch.equal(fast(x), (x + 1.25).acosh())
    assert "lacks acoshf" in fast.report.reason


def test_engine_is_closed_before_its_context_even_in_a_cycle(monkeypatch):
    closed = []
    for kind in (llvm.ExecutionEngine, llvm.ContextRef):

        def dispose(self, original=kind._dispose):
            closed.append(type(self))
            original(self)

        gc.collect()
        monkeypatch.setattr(kind, "_dispose", dispose)
    code = MachineCode("define i64 @f() {\nret i64 7\n}")
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(code.address("f"))() == 7
    code.cycle = code
    del code
    gc.collect()
    assert closed == [llvm.ExecutionEngine, llvm.ContextRef]


def many_kinds_of_kernel(x, index):
    x = x.detach().requires_grad_()
    draws = torch.distributions.Gamma(x.exp(), 1.0).rsample() + torch.randn_like(x)
    wide = x.double()
    parts = [
        (x @ x.T).softmax(1).cumsum(0),
        draws[index].lgamma() + x[index].sin().hypot(x[0]).erf(),
        wide.digamma() + wide.atan2(wide.tanh()).remainder(wide.exp()) + wide.floor() + x.round(),
        torch.poisson(x.detach().abs()) + (index // 2).sum(),
    ]
    total = sum(part.sum() for part in parts)
    return torch.autograd.grad(total, x)[0]


@pytest.fixture(scope="module")
def modules():
    """The IR of kernels, of the driver that calls them, and of the NUTS sampler."""
    texts, compile_text = [], MachineCode.__init__

    def note(self, text):
        texts.append(text)
        compile_text(self, text)

    with pytest.MonkeyPatch.context() as patch:
        fast = jit(many_kinds_of_kernel)
        jit(torch.neg)(torch.ones(1))  # So that the self-check is not among them.
        patch.setattr(engine, "_host", lambda: ("", ""))  # Vectors as wide as those platforms get.
        patch.setattr(MachineCode, "__init__", note)
        fast(torch.rand(9, 37) + 0.5, torch.tensor([3, 0, 3]))
        assert fast.report.compiled
        patch.setattr(driver, "is_x86", lambda: False)  # Only x86 has the register for flushing.
        driver.driver.__wrapped__()
        trajectory._compiled.__wrapped__()
    return texts


@pytest.mark.parametrize("platform", PLATFORMS)
def test_other_platforms_compile_it_and_call_only_what_is_checked(platform, modules):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, processor = PLATFORMS[platform]
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(processor, opt=1)
    except RuntimeError:
        pytest.skip(f"this build of llvmlite cannot write code for {platform}")
    called = set()
    for text in modules:
        with new_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple = triple
            module.verify()
            assembly = machine.emit_assembly(module)
        pattern = r"(?:\tbl\t|\tcallq\t|movabsq\t\$|:abs_g0_nc:|adrp\tx\d+, )_*([a-z][a-z0-9]*)\b"
        symbols = {x for x in re.findall(pattern, assembly) if not re.fullmatch(r"f\d+", x)}
        assert symbols <= c_functions(text) | IMPLIED
        called |= symbols
    assert {"sinf", "hypot"} <= called and "hypotf" not in called
