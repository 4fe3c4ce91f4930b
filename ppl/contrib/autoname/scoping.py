"""Handlers that put a prefix or a counter on the names of sample sites."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message, effectful
from ppl.poutine.util import site_is_subsample

__all__ = ["NameCountMessenger", "ScopeMessenger", "name_count", "scope"]


@effectful(type="scope")
def _open_scope() -> str:
    """Announces a scope, and returns the suffix that :func:`name_count` gives it."""
    return ""


class _Renaming(Messenger):
    """Renames sample sites. A plate's index is one, so the plate is renamed with it."""

    _copy_per_call = True

    def __enter__(self) -> Any:
        self._plates: dict[str, str] = {}
        return super().__enter__()

    def _rename(self, name: str) -> str:
        raise NotImplementedError

    def _pyro_sample(self, msg: Message) -> None:
        name, msg["name"] = msg["name"], self._rename(msg["name"])
        if site_is_subsample(msg):
            self._plates[name] = msg["name"]
        msg["cond_indep_stack"] = tuple(
            frame._replace(name=self._plates.get(frame.name, frame.name))
            for frame in msg["cond_indep_stack"]
        )


class ScopeMessenger(_Renaming):
    """The handler behind :func:`scope`."""

    def __init__(self, prefix: str | None = None, inner: bool | None = None) -> None:
        self.prefix, self.inner = prefix, inner

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        if self.prefix is None:
            return ScopeMessenger(getattr(fn, "__name__", type(fn).__name__), self.inner)(fn)
        return super().__call__(fn)

    def __enter__(self) -> Any:
        if self.prefix is None:
            raise ValueError(
                "In a `with` statement, scope needs a prefix, as in scope(prefix='a')."
            )
        unseen = {"_do_not_trace": True}
        self._folder = self.prefix + (
            "" if self.inner else _open_scope(name=self.prefix, infer=unseen)
        )
        return super().__enter__()

    def _rename(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def _pyro_scope(self, msg: Message) -> None:
        msg["name"] = self._rename(msg["name"])


class NameCountMessenger(_Renaming):
    """The handler behind :func:`name_count`."""

    def __enter__(self) -> Any:
        self._counts: Counter[tuple[str, str]] = Counter()
        return super().__enter__()

    def _next_suffix(self, kind: str, name: str) -> str:
        count = self._counts[kind, name]
        self._counts[kind, name] += 1
        return f"__{count}" if count else ""

    def _rename(self, name: str) -> str:
        while suffix := self._next_suffix("sample", name):  # The result may be taken too.
            name += suffix
        return name

    def _pyro_scope(self, msg: Message) -> None:
        if msg["value"] is None:
            msg["value"] = self._next_suffix("scope", msg["name"])


def scope(
    fn: Callable[..., Any] | None = None, prefix: str | None = None, inner: bool | None = None
) -> Any:
    """Puts ``prefix`` and a slash before the name of each sample site; parameters keep theirs.

    >>> @ppl.contrib.autoname.scope
    ... def wheel():
    ...     ppl.sample("size", dist.Normal(0.0, 1.0))
    >>> car = ppl.contrib.autoname.name_count(lambda: [wheel(), wheel()])
    >>> ppl.poutine.trace(car).get_trace().stochastic_nodes
    ['wheel/size', 'wheel__1/size']

    :param prefix: by default, the name of ``fn``.
    :param inner: makes :func:`name_count` number the sites inside, and not the scope.
    """
    handler = ScopeMessenger(prefix, inner)
    return handler if fn is None else handler(fn)


def name_count(fn: Callable[..., Any] | None = None) -> Any:
    """Appends ``__1``, ``__2`` and so on to the names of sites and scopes that come again."""
    return NameCountMessenger() if fn is None else NameCountMessenger()(fn)
