"""Presents an update rule as an ordinary torch optimizer, for training loops without SVI."""

from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from ppl.optim.rules import Batch, Rule, real_dense


class TorchRule(torch.optim.Optimizer):
    """A ``torch.optim.Optimizer`` that follows ``rule``, and takes that rule's options."""

    rule: ClassVar[type[Rule]]

    def __init__(self, params: ParamsT, *values: Any, **options: Any) -> None:
        names = [field.name for field in fields(self.rule)][: len(values)]
        options = dict(**dict(zip(names, values, strict=True)), **options)
        super().__init__(params, asdict(self.rule.from_options(options)))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns the result of ``closure``."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        rule = self.rule.from_options({f.name: group[f.name] for f in fields(self.rule)})
        if rule.lr_factor != 1:
            group["lr"] *= rule.lr_factor
        rate = {"lr": group["lr"]} if "lr" in group else {}
        for param in group["params"]:
            if param.grad is None:
                continue
            state, value = self.state[param], real_dense(param)
            state["step"] = state.get("step", 0) + 1
            buffers = {}
            for name, start in rule.initial_buffers().items():
                if name not in state:
                    state[name] = torch.full_like(value, start)
                buffers[name] = [state[name]]
            scalars = {"step": state["step"], **rate}
            rule.apply(Batch([value], [real_dense(param.grad)], buffers, scalars))
