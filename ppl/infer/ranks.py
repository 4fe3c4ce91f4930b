"""The processes of a ``torch.distributed`` job, and how they exchange results and failures.

Every rank must call the functions that communicate, and in the same order.
"""

import atexit
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as distributed

__all__ = ["RankError", "join", "rank", "size"]

_T = TypeVar("_T")
_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class RankError(RuntimeError):
    """Another rank failed, died or fell silent, or the ranks disagree."""


def join(timeout: float = 300.0) -> None:
    """Starts the default process group from ``torchrun``'s environment, unless there is one.

    :param timeout: how many seconds a rank of a new group waits for the others, each time.
    """
    if not distributed.is_available():
        raise RuntimeError("This build of torch has no torch.distributed. Install one that has.")
    if distributed.is_initialized():
        return
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, but got {timeout!r}.")
    if missing := [name for name in _VARIABLES if name not in os.environ]:
        raise RuntimeError(
            f"There is no process group, and the environment lacks {', '.join(missing)}. Launch "
            "the script with `torchrun --nproc-per-node 2 script.py`, or first call "
            "torch.distributed.init_process_group."
        )
    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    patience = timedelta(seconds=timeout)
    store, number, count = next(distributed.rendezvous("env://", timeout=patience))
    store.set_timeout(patience)
    store = distributed.PrefixStore(_fresh_prefix(store, number, count, timeout), store)
    distributed.init_process_group(backend, None, patience, count, number, store)
    atexit.register(_leave)


def _fresh_prefix(store: Any, number: int, count: int, timeout: float) -> str:
    """A new name that all ranks share. Each asks rank 0 for it, under a new name of its own.

    ``torchrun`` keeps its store when it restarts a job, so plain keys would hold the addresses of
    dead ranks. Its count of restarts will not do, as that can differ between machines.
    """
    name, deadline = uuid.uuid4().hex, time.monotonic() + timeout
    if number:
        store.set(f"ppl/asks/{number}", name)
        prefix = store.get(name).decode()
        store.add(prefix, 1)
        return prefix
    while (joined := 1 + store.add(name, 0)) < count:
        if time.monotonic() > deadline:
            raise RankError(f"Only {joined} of {count} ranks joined the job within {timeout:g} s.")
        for key in (f"ppl/asks/{other}" for other in range(1, count)):
            if store.check([key]):
                store.set(store.get(key).decode(), name)
        time.sleep(0.01)
    return name


def _leave() -> None:
    if distributed.is_initialized():  # Its threads can abort a process that ends without this.
        distributed.destroy_process_group()


def rank() -> int:
    """This process's number, from 0. It calls :func:`join`."""
    join()
    return distributed.get_rank()


def size() -> int:
    """The number of processes. It calls :func:`join`."""
    join()
    return distributed.get_world_size()


def lost_contact(error: RuntimeError) -> RankError:
    """What to raise when a collective has failed."""
    return RankError(
        f"Rank {rank()} lost contact with another rank, which has died or did not answer within "
        f"the process group's timeout. Restart the job from its last checkpoint. Cause: {error}"
    )


@contextmanager
def communicating() -> Iterator[None]:
    """Explains the failure of a collective inside."""
    join()
    try:
        yield
    except RuntimeError as error:
        raise lost_contact(error) from error


def all_gather(value: _T) -> list[_T]:
    """Every rank's picklable ``value``, in order of rank."""
    values: list[Any] = [None] * size()
    with communicating():
        distributed.all_gather_object(values, value)
    return values


def gather(value: _T) -> list[_T] | None:
    """Like :func:`all_gather` on rank 0. The other ranks get None."""
    values: list[Any] | None = None if rank() else [None] * size()
    with communicating():
        distributed.gather_object(value, values, dst=0)
    return values


def broadcast(value: _T) -> _T:
    """Rank 0's picklable ``value``."""
    holder = [value]
    with communicating():
        distributed.broadcast_object_list(holder, src=0)
    return holder[0]


@contextmanager
def together(share: Callable[[Any], list[Any]] = all_gather) -> Iterator[None]:
    """Waits for every rank to finish a block that does not communicate.

    If one raises, it gets its own exception and the others get a :class:`RankError` that quotes it.
    """
    try:
        yield
    except BaseException as error:
        try:
            share(describe(error))
        except RankError as second:
            error.add_note(str(second))
        raise
    raise_failures(share(None))


def describe(error: BaseException) -> str:
    """An exception as text, since not every one can be pickled."""
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def raise_failures(failures: list[str | None]) -> None:
    """Raises for the first rank whose entry is a result of :func:`describe`."""
    for number, failure in enumerate(failures):
        if failure == "KeyboardInterrupt":
            raise KeyboardInterrupt(f"Rank {number} was interrupted.")
        if failure is not None:
            raise RankError(f"Rank {number} raised {failure}")
