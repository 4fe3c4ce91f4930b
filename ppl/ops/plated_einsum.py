"""Variable elimination with plates, in the notation of ``einsum``."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ppl.ops.factors import logsumexp
from ppl.ops.precision import widest_float


class _Arithmetic(NamedTuple):
    times: Callable[[Tensor, Tensor], Tensor]
    total: Callable[[Tensor, int], Tensor]
    product: Callable[[Tensor, int], Tensor]


_PLAIN = _Arithmetic(torch.mul, torch.sum, torch.prod)
_LOGS = _Arithmetic(torch.add, lambda table, dim: logsumexp(table, [dim]), torch.sum)
_BACKENDS = {"torch": _PLAIN, "ppl.ops.einsum.torch_log": _LOGS, "pyro.ops.einsum.torch_log": _LOGS}


class _Term(NamedTuple):
    symbols: str
    table: Tensor

    def over(self, symbols: str) -> Tensor:
        """The table, arranged to broadcast with one over ``symbols``."""
        order = [self.symbols.index(each) for each in symbols if each in self.symbols]
        index = tuple(slice(None) if each in self.symbols else None for each in symbols)
        return self.table.permute(order)[index]

    def without(self, symbol: str, reduce: Callable[[Tensor, int], Tensor]) -> "_Term":
        return _Term(
            self.symbols.replace(symbol, ""), reduce(self.table, self.symbols.index(symbol))
        )


def einsum(
    equation: str,
    *operands: Tensor,
    plates: str = "",
    backend: str = "torch",
    cache: object = None,
    modulo_total: bool = False,
) -> tuple[Tensor, ...]:
    """Like ``torch.einsum``, but multiplies along ``plates``, and allows several outputs.

    A symbol that always comes with a plate is a separate variable for each entry of that plate.

    >>> prior, likelihoods = torch.tensor([0.5, 0.5]), torch.tensor([[1.0, 1.0], [2.0, 3.0]])
    >>> ppl.ops.contract.einsum("a,ai->a,", prior, likelihoods, plates="i")
    (tensor([0.5000, 3.0000]), tensor(3.5000))

    :param backend: ``"torch"``, or ``"ppl.ops.einsum.torch_log"`` if all tables hold logarithms.
    :param cache: unused, like ``modulo_total``; in Pyro they permit shortcuts.
    """
    if backend not in _BACKENDS:
        raise ValueError(f"The backend is one of {list(_BACKENDS)}, but got {backend!r}.")
    inputs, arrow, outputs = equation.replace(" ", "").partition("->")
    names = inputs.split(",")
    if not arrow or [len(set(name)) for name in names] != [each.dim() for each in operands]:
        raise ValueError(
            f"The equation {equation!r} needs '->', and a distinct symbol for each dim of the "
            f"operands, whose shapes are {[tuple(each.shape) for each in operands]}."
        )
    terms = [_Term(*pair) for pair in zip(names, operands, strict=True)]
    sizes: dict[str, int] = {}
    for term in terms:
        for symbol, size in zip(term.symbols, term.table.shape, strict=True):
            if sizes.setdefault(symbol, size) != size:
                raise ValueError(f"Symbol {symbol!r} has the sizes {sizes[symbol]} and {size}.")
    homes = {
        symbol: set(plates).intersection(*(name for name in names if symbol in name))
        for symbol in sizes
        if symbol not in plates
    }
    results, rules = [], _BACKENDS[backend]
    for output in outputs.split(","):
        needed = set(output).union(*(homes.get(symbol, ()) for symbol in output))
        if not needed <= set(output) <= sizes.keys():
            raise ValueError(
                f"The output {output!r} may use only symbols of the inputs, each with its plates."
            )
        solve = functools.partial(_eliminate, homes=homes, sizes=sizes, rules=rules)
        if set(output) & set(plates):
            shape = [sizes[symbol] for symbol in output]
            results.append(_by_derivative(solve, terms, output, shape, rules is _LOGS))
        else:
            results.append(solve(terms, output))
    return tuple(results)


def _symbols(terms: Iterable[_Term]) -> str:
    return "".join(dict.fromkeys("".join(term.symbols for term in terms)))


def _join(terms: list[_Term], symbols: str, rules: _Arithmetic) -> _Term:
    return _Term(symbols, functools.reduce(rules.times, (term.over(symbols) for term in terms)))


def _eliminate(
    terms: list[_Term],
    output: str,
    homes: dict[str, set[str]],
    sizes: dict[str, int],
    rules: _Arithmetic,
) -> Tensor:
    def multiply_out(term: _Term) -> _Term:
        """Removes the plates that none of the term's variables lives in."""
        for plate in term.symbols:
            if plate not in homes and not any(plate in homes.get(s, ()) for s in term.symbols):
                term = term.without(plate, rules.product)
        return term

    terms = [multiply_out(term) for term in terms]
    while left := [s for s in _symbols(terms) if s in homes and s not in output]:
        scopes = {s: _symbols(term for term in terms if s in term.symbols) for s in left}
        ready = [s for s in left if set(scopes[s]) - homes.keys() == homes[s]]
        if not ready:
            raise NotImplementedError(
                f"Symbols {left} are coupled across plates of which neither lies inside the "
                "other, so summing them out takes exponential time."
            )
        symbol = min(ready, key=lambda s: math.prod(sizes[each] for each in scopes[s]))
        joint = _join([term for term in terms if symbol in term.symbols], scopes[symbol], rules)
        terms = [term for term in terms if symbol not in term.symbols]
        terms.append(multiply_out(joint.without(symbol, rules.total)))
    return _join(terms, output, rules).table


def _by_derivative(
    solve: Callable[..., Tensor], terms: list[_Term], output: str, shape: list[int], is_log: bool
) -> Tensor:
    """The total is linear in each slice of an extra factor, and its slope there is the output."""
    like = terms[0].table
    if is_log and not like.is_mps:  # The slope is a probability, which must not underflow.
        terms = [term._replace(table=term.table.to(widest_float(term.table))) for term in terms]
    keep = torch.is_grad_enabled() and any(term.table.requires_grad for term in terms)
    with torch.enable_grad():
        neutral = terms[0].table.new_full(shape, 0.0 if is_log else 1.0).requires_grad_()
        total = solve([*terms, _Term(output, neutral)], "")
        (slope,) = torch.autograd.grad(total, neutral, create_graph=keep)
    return (slope.log() + (total if keep else total.detach()) if is_log else slope).to(like.dtype)
