"""The statements that models and guides are written in."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from ppl import distributions as dist
from ppl import poutine, settings
from ppl.distributions.masking import parameter_of
from ppl.params import get_param_store, param_with_module_name
from ppl.params.names import DIVIDER
from ppl.params.values import InitialValue
from ppl.poutine.labels import event_labels
from ppl.poutine.observations import as_mask, as_observation, as_tensor
from ppl.poutine.plate_messenger import PlateMessenger
from ppl.poutine.runtime import InferDict, am_i_wrapped, apply_stack, evaluate, new_message
from ppl.poutine.util import enable_validation
from ppl.util import user_stacklevel

__all__ = [
    "clear_param_store",
    "deterministic",
    "enable_validation",
    "factor",
    "get_param_store",
    "module",
    "param",
    "plate",
    "plate_stack",
    "random_module",
    "sample",
    "subsample",
    "validation_enabled",
]

_Module = TypeVar("_Module", bound=nn.Module)


def sample(
    name: str,
    fn: Callable[..., Any] | torch.distributions.Distribution,
    *args: Any,
    obs: Any = None,
    obs_mask: Any = None,
    infer: InferDict | None = None,
    missing: Literal["error", "skip"] = "error",
    labels: Any = None,
    **kwargs: Any,
) -> Tensor:
    """Draws the random variable ``name`` from the distribution ``fn``, or observes it.

    >>> level = ppl.sample("level", dist.Normal(0.0, 1.0))
    >>> level.shape
    torch.Size([])

    :param obs: the data: a tensor, array, pandas Series, list or number.
    :param obs_mask: True for the entries of ``obs`` that were seen. The others become the latent
        site ``f"{name}_unobserved"``, and the result holds both.
    :param infer: options for inference, such as ``{"enumerate": "parallel"}``.
    :param missing: ``"skip"`` leaves the NaN entries of the data out of the density.
    :param labels: names for the entries of the last event dim, by which results show them; or a
        dict from event dims to such names.
    """
    if not isinstance(name, str):
        raise TypeError(f"The first argument of ppl.sample is the site's name, but got {name!r}.")
    if missing not in ("error", "skip"):
        raise ValueError(f"Site {name!r} got missing={missing!r}. Choose 'error' or 'skip'.")
    if isinstance(fn, type) or not (callable(fn) or hasattr(fn, "log_prob")):
        raise TypeError(
            f"Site {name!r} needs a distribution from ppl.distributions, such as "
            f"dist.Normal(0.0, 1.0), but got {fn!r}."
        )
    if labels is not None and hasattr(fn, "event_shape"):
        infer = {**(infer or {}), "_labels": event_labels(name, labels, fn.event_shape)}
    elif labels is not None:  # Any other function is handed the keywords that it was given.
        kwargs["labels"] = labels
    if obs is not None:
        obs = as_observation(name, obs, fn)
    if obs_mask is not None:
        return _impute(name, fn, obs, obs_mask, *args, infer=infer, missing=missing, **kwargs)
    if not am_i_wrapped():
        if obs is None:
            return evaluate(fn, args, kwargs)
        warnings.warn(
            f"Site {name!r} observes a value outside of inference, which has no effect.",
            RuntimeWarning,
            stacklevel=user_stacklevel(),
        )
        return obs
    msg = new_message("sample", name, fn, args, kwargs, obs, obs is not None, infer)
    if missing == "skip":
        msg["missing"] = missing
    apply_stack(msg)
    return msg["value"]


def _impute(name: str, fn: Any, obs: Any, obs_mask: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    seen = torch.as_tensor(as_mask(name, obs_mask), device=parameter_of(fn).device)
    infer = kwargs.pop("infer") or {}  # Its options, such as enumeration, are for the latent part.
    part = {"_part_of": name, "_labels": infer.get("_labels")}
    with poutine.mask(mask=seen):
        known = sample(f"{name}_observed", fn, *args, obs=obs, infer=part, **kwargs)
    with poutine.mask(mask=~seen):
        drawn = sample(f"{name}_unobserved", fn, *args, infer=infer | part, **kwargs)
    event_dim = len(fn.event_shape)
    if not drawn.is_floating_point():  # Categories with gaps can only have come as floats.
        known = known.to(drawn.dtype)
    try:
        value = torch.where(seen.reshape(seen.shape + (1,) * event_dim), known, drawn)
    except RuntimeError as error:
        raise ValueError(
            f"Site {name!r} has an obs_mask of shape {tuple(seen.shape)}, which does not broadcast "
            f"with its batch shape {tuple(drawn.shape[: drawn.dim() - event_dim])} and its data of "
            f"shape {tuple(known.shape)}. Give one bool for each event."
        ) from error
    return deterministic(name, value, event_dim, labels=part["_labels"])


def factor(name: str, log_factor: Tensor | float, has_rsample: bool | None = None) -> None:
    """Adds ``log_factor`` to the log density.

    In a guide, ``has_rsample`` says whether the factor comes from reparameterised draws alone.
    """
    if not isinstance(log_factor, Tensor):
        log_factor = torch.as_tensor(log_factor, dtype=torch.get_default_dtype())
    unit = dist.Unit(log_factor, has_rsample=has_rsample)
    _record(name, unit, unit.sample(), {"is_auxiliary": True})


def deterministic(
    name: str, value: Tensor, event_dim: int | None = None, *, labels: Any = None
) -> Tensor:
    """Records ``value`` in traces and predictions. It adds nothing to the log density.

    ``event_dim`` is the number of rightmost dims that belong to no plate; by default, all.
    ``labels`` name their entries, as for :func:`sample`.
    """
    if not am_i_wrapped():
        return value
    value = torch.as_tensor(value)
    event_dim = value.dim() if event_dim is None else event_dim
    fn = dist.Delta(value, event_dim=event_dim, validate_args=False).mask(False)
    named = {} if labels is None else {"_labels": event_labels(name, labels, fn.event_shape)}
    return _record(name, fn, value, {"_deterministic": True, **named})


def _record(name: str, fn: object, value: Tensor, infer: InferDict) -> Tensor:
    msg = new_message("sample", name, fn, value=value, is_observed=True, infer=infer)
    apply_stack(msg)
    return msg["value"]


def param(
    name: str,
    init_tensor: InitialValue | None = None,
    constraint: Constraint = constraints.real,
    event_dim: int | None = None,
) -> Tensor:
    """Returns the learnable value ``name``, creating it in the store on first use.

    >>> scale = ppl.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
    >>> ppl.param("scale").item()
    1.0

    :param init_tensor: the initial constrained value, which is copied, or a function that makes it.
    :param event_dim: if given, the dims left of the last ``event_dim`` follow the enclosing plates
        and are subsampled with them.
    """
    args = (name,) if init_tensor is None else (name, init_tensor)
    return param_statement(get_param_store().get_param, args, constraint, event_dim)


def param_statement(
    fetch: Callable[..., Tensor],
    args: tuple[Any, ...],
    constraint: Constraint,
    event_dim: int | None,
) -> Tensor:
    """Sends the param site ``args[0]``, whose value comes from ``fetch`` unless it is handled."""
    if event_dim is not None and event_dim < 0:
        raise ValueError(f"Parameter {args[0]!r} got event_dim={event_dim}; it cannot be negative.")
    options = {"constraint": constraint, "event_dim": event_dim}
    msg = new_message("param", args[0], fetch, args, options)
    apply_stack(msg)
    return msg["value"]


def clear_param_store() -> None:
    """Forgets every parameter in the current store. Call it between unrelated fits."""
    get_param_store().clear()


class plate(PlateMessenger):
    """Declares that sites are conditionally independent along one dim, or across a loop.

    ``with plate(...) as index`` broadcasts the distributions inside along a batch dim.
    ``for i in plate(...)`` yields the positions one at a time.

    >>> with ppl.plate("rows", 1000, subsample_size=10) as rows:
    ...     z = ppl.sample("z", dist.Normal(0.0, 1.0))
    >>> len(rows), z.shape
    (10, torch.Size([10]))

    :param size: the full number of entries.
    :param subsample_size: draw a minibatch of this many, and scale the log density to match.
    :param subsample: the positions of the minibatch, to use instead of drawing them.
    :param dim: the negative batch dim; by default, the rightmost one that is free.
    :param device: where to put the index.
    :param labels: a distinct name for each entry, for results; it also sets the size.
    """


@contextmanager
def plate_stack(prefix: str, sizes: Sequence[int], rightmost_dim: int = -1) -> Iterator[None]:
    """Enters one plate for each of ``sizes``, on adjacent dims that end at ``rightmost_dim``."""
    with ExitStack() as plates:
        for i, size in enumerate(reversed(sizes)):
            plates.enter_context(plate(f"{prefix}_{i}", size, dim=rightmost_dim - i))
        yield


def subsample(data: Tensor, event_dim: int) -> Tensor:
    """Selects the enclosing plates' minibatches from full-size ``data``.

    ``event_dim`` is the number of rightmost dims that belong to no plate.
    """
    if not isinstance(data, Tensor):
        data = as_tensor("ppl.subsample", data).to(torch.get_default_device())
        data = data.to(torch.get_default_dtype()) if data.is_floating_point() else data
    if event_dim < 0:
        raise ValueError(f"ppl.subsample got event_dim={event_dim}; it cannot be negative.")
    msg = new_message("subsample", None, None, (data,), {"event_dim": event_dim}, data)
    apply_stack(msg)
    return msg["value"]


def module(name: str, nn_module: _Module, update_module_params: bool = False) -> _Module:
    """Registers a torch module's parameters in the store, as ``f"{name}$$${parameter}"``.

    Values that were loaded into the store are always copied into the module. With
    ``update_module_params``, it also takes the values of an earlier module of this name, and any
    that a handler substitutes.

    >>> layer = ppl.module("layer", torch.nn.Linear(3, 1))
    >>> sorted(ppl.get_param_store())
    ['layer$$$bias', 'layer$$$weight']
    """
    if not isinstance(nn_module, nn.Module):
        raise TypeError(
            f"ppl.module({name!r}, ...) needs a torch.nn.Module, but got {nn_module!r}."
        )
    if DIVIDER in name:
        raise ValueError(f"The module name {name!r} contains {DIVIDER!r}, which is reserved.")
    store = get_param_store()
    values: dict[int, Tensor] = {}  # A tied weight is declared once.
    for prefix, owner in _named_submodules(name, nn_module):
        for key in owner._buffers:
            store.adopt_buffer(prefix + key, owner, key)
        for key, leaf in owner._parameters.items():
            if leaf is None:
                continue
            full_name = prefix + key
            if id(leaf) not in values:
                replaceable = update_module_params and full_name in store
                if store.is_unclaimed(full_name) or (leaf.requires_grad and not replaceable):
                    store.adopt(full_name, leaf, owner, share=False)
                values[id(leaf)] = param(full_name, leaf) if leaf.requires_grad else leaf
            if update_module_params:
                _set_parameter(owner, key, values[id(leaf)])
    return nn_module


def _named_submodules(name: str, root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, submodule in root.named_modules():
        yield param_with_module_name(name, f"{path}." if path else ""), submodule


def _set_parameter(owner: Any, key: str, value: Tensor) -> None:
    owner._parameters[key] = value  # setattr() would refuse a tensor that is not a Parameter.


def random_module(
    name: str,
    nn_module: _Module,
    prior: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    *args: Any,
    **kwargs: Any,
) -> Callable[[], _Module]:
    """Returns a function that draws a copy of ``nn_module`` with parameters from ``prior``.

    ``prior`` is as for ``poutine.lift``. ``ppl.nn.PyroSample`` is the newer way to do this.
    """
    if args or kwargs:
        raise TypeError(f"random_module({name!r}, ...) takes a name, a module and a prior only.")

    def draw() -> _Module:
        with poutine.lift(prior=prior):
            values = {
                id(leaf): param(param_with_module_name(name, key), leaf)
                for key, leaf in nn_module.named_parameters()
                if leaf.requires_grad
            }
        return copy.deepcopy(nn_module, values)  # As the memo, they stand in for the parameters.

    return draw


def validation_enabled(is_validate: bool = True) -> AbstractContextManager[None]:
    """Turns validation on or off inside a ``with`` block."""
    return settings.context(validate=bool(is_validate))
