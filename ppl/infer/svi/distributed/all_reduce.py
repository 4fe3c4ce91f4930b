"""Sums one vector over the ranks, in place, to the same bits on each.

Gloo passes even a short vector among three threads several times, which can take as long as a
compiled step. Ranks that share a machine therefore swap short vectors over Unix sockets.
"""

import os
import socket
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from selectors import EVENT_READ, DefaultSelector
from time import perf_counter
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from ppl.infer import ranks

# Each rank writes to every other, so past this many gloo's ring is cheaper.
_MAX_NEIGHBOURS = 16
# Waking a core that has gone idle takes longer than most waits for a neighbour.
_SECONDS_AWAKE = 5e-4
_NEIGHBOURS: "weakref.WeakKeyDictionary[Any, tuple[dict[int, socket.socket], int]]" = (
    weakref.WeakKeyDictionary()
)


def summing(vector: Tensor) -> Callable[[], object]:
    """A function that replaces ``vector`` by its sum over the ranks. All ranks call both."""
    ranks.join()
    group = distributed.group.WORLD
    if group not in _NEIGHBOURS:
        _NEIGHBOURS[group] = _connect(group)
    links, max_bytes = _NEIGHBOURS[group]
    if vector.is_cpu and vector.nbytes <= max_bytes:
        return _SocketSum(vector, links)
    return partial(distributed.all_reduce, vector)


class _SocketSum:
    def __init__(self, vector: Tensor, links: dict[int, socket.socket]) -> None:
        self._vector, self._links, self._timeout = vector, links, _group_timeout()
        self._parts = [
            torch.empty_like(vector) if rank in links else vector for rank in range(len(links) + 1)
        ]
        self._own = vector.numpy().data.cast("B")
        self._inboxes = [(links[r], self._parts[r].numpy().data.cast("B")) for r in links]

    def __call__(self) -> None:
        try:
            for link in self._links.values():
                link.sendall(self._own)
            for link, inbox in self._inboxes:
                self._receive(link, inbox)
        except OSError as error:
            for link in self._links.values():  # Which tells the other ranks at once.
                link.close()
            raise RuntimeError(str(error)) from error
        total, *others = self._parts
        for part in others:  # In order of rank, so that all round alike.
            total.add_(part)
        if total is not self._vector:
            self._vector.copy_(total)

    def _receive(self, link: socket.socket, inbox: memoryview) -> None:
        began = perf_counter()
        while inbox:
            try:
                count = link.recv_into(inbox, 0, socket.MSG_DONTWAIT)
            except BlockingIOError:
                if perf_counter() - began < _SECONDS_AWAKE:
                    os.sched_yield()
                elif not _wait(link, self._timeout):
                    raise TimeoutError(f"No answer in {self._timeout:g} s.") from None
                continue
            if not count:
                raise ConnectionError("It closed its connection.")
            inbox = inbox[count:]


def _wait(link: socket.socket, seconds: float) -> bool:
    with DefaultSelector() as selector:
        selector.register(link, EVENT_READ)
        return bool(selector.select(seconds))


def _group_timeout() -> float:
    group: Any = distributed.group.WORLD
    try:  # Torch has no public way to read it.
        return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
    except (AttributeError, RuntimeError):
        return distributed.default_pg_timeout.total_seconds()


def _connect(group: object) -> tuple[dict[int, socket.socket], int]:
    """A socket to each other rank, and the most bytes that one takes without blocking, or 0."""
    rank, size = ranks.rank(), ranks.size()
    if not 1 < size <= _MAX_NEIGHBOURS:
        return {}, 0
    links: dict[int, socket.socket] = {}
    with ExitStack() as stack:
        path, max_bytes = None, 0
        with suppress(OSError, AttributeError):  # Not every system has such sockets.
            folder = stack.enter_context(tempfile.TemporaryDirectory())  # Only its owner can enter.
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(os.path.join(folder, "rank"))
            listener.listen(size)
            path = listener.getsockname()
        paths = ranks.all_gather(path)
        with suppress(OSError):  # Another machine's folder does not exist here.
            if None not in paths:
                for other in range(rank):
                    links[other] = socket.socket(socket.AF_UNIX)
                    links[other].connect(str(paths[other]))
                    links[other].sendall(bytes([rank]))
                max_bytes = listener.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 4
        max_bytes = min(ranks.all_gather(max_bytes))
        if not max_bytes:
            for link in links.values():
                link.close()
            return {}, 0
        for _ in range(rank + 1, size):
            link, _ = listener.accept()
            links[link.recv(1)[0]] = link
    for link in links.values():
        link.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        weakref.finalize(group, link.close)
    return links, max_bytes
