"""Matrix products that are small, or thin enough for memory to be the limit."""

from typing import Any

from ppl.compiler.arithmetic import Number
from ppl.compiler.graph import Value
from ppl.compiler.primitives import reduce
from ppl.compiler.rules.table import aten, lowers

# Above this many multiplications a blocked product repays the call into torch.
_LARGE_PRODUCT = 2**17


@lowers(aten.mm, aten.bmm)
def matmul(a: Value, b: Value) -> Any:
    rows, inner, columns = *a.shape[-2:], b.shape[-1]
    if min(rows, inner, columns) > 1 and a.size * columns > _LARGE_PRODUCT:
        return NotImplemented
    return reduce("add", a.unsqueeze(-1) * b.unsqueeze(-3), [a.ndim - 1])


@lowers(aten.mv, aten.dot, aten.vdot)
def matvec(a: Value, b: Value) -> Value:
    return reduce("add", a * b, [a.ndim - 1])


@lowers(aten.addmm, aten.baddbmm, aten.addmv)
def add_product(bias: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1) -> Any:
    product = matvec(a, b) if b.ndim == 1 else matmul(a, b)
    if product is NotImplemented:
        return NotImplemented
    return product * alpha + bias * beta if beta else product * alpha
