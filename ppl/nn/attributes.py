"""The declarations that a ``PyroModule`` turns into param and sample statements."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.distributions import constraints
from torch.distributions.constraints import Constraint


def _check_owner(declaration: object, module: object) -> None:
    if not hasattr(module, "_pyro_params"):
        raise TypeError(
            f"@{type(declaration).__name__} works only in a PyroModule, but "
            f"{type(module).__name__} is not one, or has not called super().__init__()."
        )


class PyroParam(NamedTuple):
    """Declares a constrained, learnable attribute of a ``PyroModule``.

    Assign it, as in ``self.scale = PyroParam(torch.ones(3), constraints.positive)``, or decorate
    a method that computes the initial value on first use. The module holds the unconstrained
    ``torch.nn.Parameter`` as ``scale_unconstrained``.
    """

    init_value: Any = None
    constraint: Constraint = constraints.real
    event_dim: int | None = None

    def __call__(self, init_value: Callable[..., Any]) -> "PyroParam":
        if self.init_value is not None:
            raise TypeError("This PyroParam has an initial value, so it cannot decorate a method.")
        return self._replace(init_value=init_value)

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        _check_owner(self, module)
        name = self.init_value.__name__
        if name not in module._pyro_params:
            start = functools.partial(self.init_value, module)
            setattr(module, name, self._replace(init_value=start))
        return module.__getattr__(name)


@dataclass(frozen=True)
class PyroSample:
    """Declares a random attribute of a ``PyroModule``, drawn once in each call of the module.

    ``prior`` is a distribution, or a function of the module that returns a distribution or a
    tensor, which is recorded as deterministic. Assign it, or decorate such a method.
    """

    prior: Any

    def __post_init__(self) -> None:
        if not callable(self.prior):
            raise TypeError(
                "PyroSample needs a distribution from ppl.distributions, or a function of the "
                f"module, but got {self.prior!r}."
            )

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        _check_owner(self, module)
        # By the attribute, not the function's name, which for a lambda says nothing.
        names = (k for cls in type(module).__mro__ for k, v in vars(cls).items() if v is self)
        name = next(names)
        if (
            name in module._pyro_samples
            or name in module._pyro_params
            or name in module._parameters
        ):
            return module.__getattr__(name)  # The instance has overridden its class.
        return module._read_sample(name, self.prior)
