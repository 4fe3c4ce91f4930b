"""One parameter's state under an update rule, and the update of many such parameters at once."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import asdict, replace
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ppl.compiler import is_recording
from ppl.optim.rules import Batch, Rule, Scalar, real_dense

_MANY_PARAMETERS = 64


class RuleState(torch.optim.Optimizer):
    """What a rule keeps for one parameter. It holds no reference to the parameter.

    Torch's schedulers insist on an ``Optimizer``, so this poses as one, without running the base
    constructor, which imports ``torch._dynamo``.
    """

    def __init__(self, kind: type[Rule], options: Mapping[str, Any], param: Tensor) -> None:
        self.rule = kind.from_options(options)
        self.scalars = {"step": _scalar(0.0)}
        self.buffers: dict[str, Tensor] = {}
        self.notes: dict[str, Any] = {}  # What schedulers leave in a parameter group.
        if hasattr(self.rule, "lr"):
            self.scalars["lr"] = _scalar(self.rule.lr)
        for name, value in options.items():
            for key, part in _varying_parts(name, value).items():
                if isinstance(part, Tensor):  # As in torch, its owner may change it in place.
                    self.scalars[key] = part.detach().view(())
        self._allocate(real_dense(param.detach()))

    def _allocate(self, like: Tensor) -> None:
        self._layout = like.shape, like.dtype, like.device
        for name, start in self.rule.initial_buffers().items():
            if name not in self.buffers:
                self.buffers[name] = torch.full_like(like, start)

    def options(self) -> dict[str, Any]:
        """The present options, as Python numbers."""
        now = {name: value.item() for name, value in self.scalars.items() if name != "step"}
        options = asdict(self.rule)
        if "betas" in options:
            first, second = options["betas"]
            options["betas"] = now.pop("beta1", first), now.pop("beta2", second)
        return {**options, **now, **self.notes}

    def set_option(self, name: str, value: Any) -> None:
        """Changes an option: in place, if it is one that schedules vary."""
        if not hasattr(self.rule, name):
            self.notes[name] = value
            return
        parts = _varying_parts(name, value)
        for key, part in parts.items():
            if key in self.scalars:
                self.scalars[key].fill_(part)
            else:
                self.scalars[key] = _scalar(part)
        if not parts or (name == "momentum" and value and "momentum_buffer" not in self.buffers):
            self.rule = replace(self.rule, **{name: value})
            shape, dtype, device = self._layout
            self._allocate(torch.empty(shape, dtype=dtype, device=device))

    def __getattr__(self, name: str) -> Any:
        if name == "param_groups":
            return [_ParamGroup(self)]
        if name == "defaults":
            return asdict(self.rule)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"{type(self.rule).__name__}({self.options()})"

    def step(self, closure: Any = None) -> Any:
        raise TypeError("This object cannot step alone. Call the ppl optimizer that owns it.")

    vars(step)["_wrapped_by_lr_sched"] = True  # Or a scheduler would patch each instance.

    def state_dict(self) -> dict[str, Any]:
        """The state, laid out as torch lays out that of an optimizer with one parameter."""
        return {
            "state": {0: {"step": self.scalars["step"], **self.buffers}},
            "param_groups": [{**self.options(), "params": [0]}],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes on the options and state in ``state_dict``."""
        present = self.options()
        for name, value in state_dict["param_groups"][0].items():
            if name != "params" and (name not in present or value != present[name]):
                self.set_option(name, value)
        if saved := state_dict["state"].get(0):
            self.scalars["step"].fill_(saved.get("step", 1))  # Torch's SGD does not count.
            for name, buffer in self.buffers.items():
                if name not in saved:
                    raise ValueError(f"it has no {name!r}, which {self!r} needs")
                value = real_dense(saved[name])
                if value.shape != buffer.shape:
                    raise ValueError(
                        f"it has shape {tuple(value.shape)}, not {tuple(buffer.shape)}"
                    )
                buffer.copy_(value)


class _ParamGroup(MutableMapping[str, Any]):
    """A torch parameter group whose writes reach a :class:`RuleState`."""

    def __init__(self, state: RuleState) -> None:
        self.state = state

    def __getitem__(self, name: str) -> Any:
        # Schedulers read their notes and the rate at every step, and options() is slow.
        if name in self.state.notes:
            return self.state.notes[name]
        if name == "lr" and name in self.state.scalars:
            return self.state.scalars[name].item()
        return self.state.options()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.state.set_option(name, value)

    def __delitem__(self, name: str) -> None:
        del self.state.notes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.state.options())

    def __len__(self) -> int:
        return len(self.state.options())


def update_together(
    states: Sequence[RuleState], params: Sequence[Tensor], grads: Sequence[Tensor]
) -> None:
    """Takes one step for each parameter, in as few batches as their options allow."""
    recording = is_recording()
    batches: dict[object, tuple[Rule, Batch]] = {}
    torch._foreach_add_([state.scalars["step"] for state in states], 1.0)
    for state in states:
        if state.rule.lr_factor != 1:
            state.scalars["lr"].mul_(state.rule.lr_factor)
    stretches = _like_stretches(states) if recording else []
    for index, (state, param, grad) in enumerate(zip(states, params, grads, strict=True)):
        rule = state.rule
        scalars: Mapping[str, Scalar] = state.scalars
        key: object = (rule, stretches[index]) if recording else None
        if not recording:
            scalars = {name: value.item() for name, value in state.scalars.items()}
            key = rule, *scalars.items()
        found = batches.get(key)
        if found is None:
            found = batches[key] = rule, Batch([], [], {n: [] for n in state.buffers}, scalars)
        batch = found[1]
        batch.params.append(real_dense(param))
        batch.grads.append(real_dense(grad))
        for name, buffer in state.buffers.items():
            batch.buffers[name].append(buffer)
    for rule, batch in batches.values():
        rule.apply(batch)


def _like_stretches(states: Sequence[RuleState]) -> Sequence[int]:
    """Numbers the stretches of neighbours with equal scalars, which can share their arithmetic.

    That makes the equalities part of the compiled step, so it is done only for many parameters.
    """
    names = states[0].scalars.keys()
    if len(states) < _MANY_PARAMETERS or any(state.scalars.keys() != names for state in states):
        return range(len(states))
    columns = (torch.stack([state.scalars[name] for state in states]) for name in names)
    differs = reduce(torch.logical_or, (column[1:] != column[:-1] for column in columns))
    return list(accumulate(differs.tolist(), initial=0))


def _scalar(value: Scalar) -> Tensor:
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def _varying_parts(name: str, value: Any) -> dict[str, Scalar]:
    """The scalars in an option that a schedule may vary, under their names in a batch."""
    if name == "betas":
        return {"beta1": value[0], "beta2": value[1]}
    return {name: value} if name in ("lr", "momentum") else {}
