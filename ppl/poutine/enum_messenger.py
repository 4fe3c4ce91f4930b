"""Parallel enumeration: a site takes all its values at once, along a tensor dim of its own."""

import itertools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ppl.poutine.markov_messenger import MarkovStep, active_steps
from ppl.poutine.messenger import Messenger, make_handler
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample

__all__ = ["EnumMessenger", "enum"]

LAYOUT = "_enumerate_layout"  # The key of a site's DimMeanings in its ``infer``.
DRAWS = "_enumerate_draws"  # The key of the values that num_samples drew in an earlier run.
CHAIN = "_enumerate_chain"  # The key of the chain in which a scan has summed the site out.
MAX_DIMS = 60  # Torch's limit is 64, and events need some.


class DimMeanings(NamedTuple):
    """What the enumeration dims mean at one site."""

    visible: Mapping[int, str]  # The enumerated site that each dim belongs to.
    own_dim: int | None = None  # Set if the site was enumerated here, rather than replayed.


def enumeration_strategy(msg: Message) -> str | None:
    """Returns how a site that has no value yet asks to be enumerated, if it does."""
    strategy = msg["infer"].get("enumerate")
    if not strategy or msg["value"] is not None or msg["is_observed"]:
        return None
    if strategy not in ("parallel", "sequential"):
        raise ValueError(
            f"Site {msg['name']!r} has infer={{'enumerate': {strategy!r}}}. Choose 'parallel' or "
            "'sequential'."
        )
    if strategy == "sequential" and msg["infer"].get("num_samples"):
        raise ValueError(f"Site {msg['name']!r} has num_samples, which needs 'parallel'.")
    return strategy


def support_of(site: Message) -> Tensor:
    """Returns all values of a site, with shape ``(count, *event_shape)``."""
    fn = site["fn"]
    try:
        support = fn.enumerate_support(expand=False)
    except (AttributeError, NotImplementedError) as error:
        raise NotImplementedError(
            f"Site {site['name']!r} is marked for enumeration, but its {type(fn).__name__} has no "
            "finite support shared by all entries. Remove the mark and sample it in the guide."
        ) from error
    return support.reshape(len(support), *getattr(fn, "event_shape", ()))


def place_on_dim(support: Tensor, dim: int) -> Tensor:
    """Moves the first dim of ``support`` to the batch dim ``dim``."""
    return support.reshape(len(support), *[1] * (-dim - 1), *support.shape[1:])


def _event_dim(msg: Message) -> int:
    return len(getattr(msg["fn"], "event_shape", ()))


def _dims_of_value(msg: Message, layout: DimMeanings) -> dict[int, str]:
    """The enumeration dims along which a site's value varies."""
    shape = getattr(msg["value"], "shape", ())
    shape = shape[: len(shape) - _event_dim(msg)]
    return {
        dim: owner
        for dim, owner in layout.visible.items()
        if -dim <= len(shape) and (shape[dim] > 1 or owner == msg["name"])
    }


def _pad(value: Tensor, rank: int) -> Tensor:
    return value.reshape((1,) * (rank - value.dim()) + value.shape)


class EnumMessenger(Messenger):
    """Gives each site marked ``infer={"enumerate": "parallel"}`` all its values, on a new dim.

    With ``"expand": True`` the values are expanded to the site's plates. With ``"num_samples"``
    they are that many draws.

    :param first_available_dim: The rightmost batch dim that no plate uses; it and the dims to its
        left go to enumeration. With at most ``n`` nested plates, it is ``-1 - n``.
    """

    _copy_per_call = True

    def __init__(self, first_available_dim: int | None = None) -> None:
        if first_available_dim is None or first_available_dim >= 0:
            raise ValueError(
                "poutine.enum needs a negative first_available_dim, such as -2 for a model with "
                f"one plate, but got {first_available_dim}."
            )
        self.first_available_dim = first_available_dim

    def __enter__(self) -> Any:
        super().__enter__()
        self._reset()
        return self

    def _reset(self) -> None:
        self._permanent: dict[int, str] = {}
        # By innermost markov step: for each combination of steps, the dims its values carry.
        self._held: dict[Hashable, dict[tuple[Hashable, ...], dict[int, str]]] = {}
        self._unused = self.first_available_dim

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            return
        steps = list(active_steps().values())
        visible = self._in_use([step.window for step in steps])
        infer = msg["infer"] = dict(msg["infer"])  # A replayed site shares it with its source.
        own_dim = None
        if enumeration_strategy(msg) == "parallel":
            own_dim = self._allocate(msg, msg["name"], steps, visible)
            msg["value"] = self._all_values(msg, own_dim)
            infer["_enumerate_dim"] = own_dim
        elif LAYOUT in infer and msg["value"] is not None:
            self._adopt(msg, infer[LAYOUT], steps, visible)
        infer[LAYOUT] = DimMeanings(visible, own_dim)

    def _pyro_post_sample(self, msg: Message) -> None:
        layout = msg["infer"].get(LAYOUT)
        if layout is None or msg["is_observed"] or not (dims := _dims_of_value(msg, layout)):
            return
        if keys := tuple(step.window[-1] for step in active_steps().values()):
            self._held.setdefault(keys[0], {}).setdefault(keys, {}).update(dims)
        else:
            self._permanent.update(dims)

    def _in_use(self, windows: list[tuple[Hashable, ...]]) -> dict[int, str]:
        """The dims of all values whose every markov step lies in one of ``windows``."""
        dims = dict(self._permanent)
        open_keys = dict.fromkeys(itertools.chain(*windows))
        for key in open_keys:
            for keys, held in self._held.get(key, {}).items():
                if all(other in open_keys for other in keys):
                    dims.update(held)
        return dims

    def _allocate(
        self, msg: Message, owner: str, steps: list[MarkovStep], visible: dict[int, str]
    ) -> int:
        """Finds a free dim for the enumerated site ``owner``, and adds it to ``visible``."""
        dim = self._unused
        if steps:
            taken = self._in_use([step.reach for step in steps]) | visible
            dim = next(d for d in itertools.count(self.first_available_dim, -1) if d not in taken)
        if -dim > MAX_DIMS:
            raise ValueError(
                f"Site {msg['name']!r} needs more than {MAX_DIMS} tensor dims for enumeration. "
                "Let dims be reused by writing the loop as `for t in ppl.markov(...)`, or use a "
                "vectorized plate."
            )
        batch_shape = getattr(msg["fn"], "batch_shape", ())
        if -dim <= len(batch_shape) and batch_shape[dim] != 1:
            raise ValueError(
                f"Enumeration dim conflict at site {msg['name']!r}: dim {dim} of its batch shape "
                f"{tuple(batch_shape)} is needed for enumeration. If the site depends on an older "
                "step, raise markov's history; if the dim is a plate, raise max_plate_nesting "
                "(lower first_available_dim); if it belongs to the event, use .to_event()."
            )
        self._unused = min(self._unused, dim - 1)
        visible[dim] = owner
        return dim

    def _all_values(self, msg: Message, dim: int) -> Tensor:
        fn, event_dim = msg["fn"], _event_dim(msg)
        if (earlier := msg["infer"].get(DRAWS)) is not None:
            return earlier
        if count := msg["infer"].get("num_samples"):
            draws = fn((count,))
            rank = max(draws.dim() - 1, event_dim - dim)
            draws = draws.reshape(count, *[1] * (rank + 1 - draws.dim()), *draws.shape[1:])
            return draws.transpose(0, dim - event_dim).squeeze(0)
        values = place_on_dim(support_of(msg), dim)
        if msg["infer"].get("expand"):
            plates = fn.batch_shape[max(len(fn.batch_shape) + self.first_available_dim + 1, 0) :]
            return values.expand(*values.shape[: -dim - len(plates)], *plates, *fn.event_shape)
        return values

    def _adopt(
        self, msg: Message, source: DimMeanings, steps: list[MarkovStep], visible: dict[int, str]
    ) -> None:
        """Moves a replayed value from the enumeration dims of its own run to those of this one."""
        here = {owner: dim for dim, owner in visible.items()}
        moves = {
            dim: here.get(owner) or self._allocate(msg, owner, steps, visible)
            for dim, owner in _dims_of_value(msg, source).items()
        }
        if any(old != new for old, new in moves.items()):
            event_dim = _event_dim(msg)
            value = _pad(msg["value"], event_dim - min(moves.values()))
            value = value.movedim(
                [dim - event_dim for dim in moves], [dim - event_dim for dim in moves.values()]
            )
            msg["value"] = value.reshape(value.shape[min(moves.values()) - event_dim :])
        if (own_dim := msg["infer"].get("_enumerate_dim")) in moves:
            msg["infer"]["_enumerate_dim"] = moves[own_dim]


enum = make_handler(EnumMessenger)
