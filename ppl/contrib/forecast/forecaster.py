"""Fits a forecasting model by SVI or by MCMC, and draws forecasts from the fit."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import ppl
from ppl import poutine
from ppl.contrib.forecast.model import TIME, ForecastingModel, check_series
from ppl.infer import MCMC, NUTS, SVI, Trace_ELBO
from ppl.infer.autoguide import AutoNormal, init_to_sample
from ppl.infer.reparam import DiscreteCosineReparam, HaarReparam
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample

__all__ = ["Forecaster", "ForecastingModel", "HMCForecaster"]

Values = dict[str, Tensor]
_TIME_REPARAMS = {"haar": HaarReparam, "dct": DiscreteCosineReparam}


def _time_dim(site: Message) -> int | None:
    """The dim of the site's value that is time, if it has one."""
    in_time = any(frame.name == TIME for frame in site["cond_indep_stack"])
    return -1 - len(site["fn"].event_shape) if in_time else None


def _values(trace: poutine.Trace) -> Values:
    sites = (site for site in trace.nodes.values() if site["type"] == "sample")
    return {site["name"]: site["value"] for site in sites if not site_is_subsample(site)}


class _Continue(Messenger):
    """Gives latents their fitted values. Steps beyond those are drawn from the prior."""

    def __init__(self, values: Values, steps: int) -> None:
        self.values, self.steps = values, steps

    def _pyro_sample(self, msg: Message) -> None:
        name, fn = msg["name"], msg["fn"]
        if msg["value"] is not None or name not in self.values:
            return
        value, dim = self.values[name], _time_dim(msg)
        shape = list(fn.batch_shape + fn.event_shape)
        if dim is not None:
            duration, shape[dim] = shape[dim], self.steps
        if list(value.shape) != shape:
            raise ValueError(
                f"Site {name!r} was fitted with shape {tuple(value.shape)}, but now needs "
                f"{tuple(shape)}. Draw latents that vary in time inside self.time_plate, and "
                "forecast from the data that were fitted."
            )
        if dim is not None and duration > self.steps:
            value = torch.cat(
                [value, fn.sample().narrow(dim, self.steps, duration - self.steps)], dim
            )
        msg["value"] = value


class _Forecaster(nn.Module):
    def __init__(
        self, model: ForecastingModel, data: Tensor, covariates: Tensor, time_reparam: str | None
    ) -> None:
        check_series(data, covariates)
        if data.shape[-2] != covariates.shape[-2]:
            raise ValueError(
                f"To fit, data and covariates need the same steps, but have {data.shape[-2]} and "
                f"{covariates.shape[-2]}. Pass the future covariates when you forecast."
            )
        if time_reparam is not None and time_reparam not in _TIME_REPARAMS:
            raise ValueError(f"time_reparam is None, 'haar' or 'dct', but got {time_reparam!r}.")
        super().__init__()
        self.model, self.time_reparam = model, time_reparam

    def _fitted_model(self) -> Callable[..., Any]:
        """The model in the coordinates in which it is fitted."""
        if self.time_reparam is None:
            return self.model
        return poutine.reparam(self.model, _InTime(_TIME_REPARAMS[self.time_reparam]))

    def _survey(self, data: Tensor, covariates: Tensor, values: Values) -> list[Message]:
        """Runs the model to count its plates, and returns its latent sites."""
        with poutine.block(), poutine.trace() as tracer, _Continue(values, data.shape[-2]):
            self._fitted_model()(data, covariates)
        sites = [site for site in tracer.trace.nodes.values() if site["type"] == "sample"]
        dims = [frame.dim or 0 for site in sites for frame in site["cond_indep_stack"]]
        self.max_plate_nesting = max([data.dim() - 1, *(-dim for dim in dims)])
        return [site for site in sites if not (site["is_observed"] or site_is_subsample(site))]

    def _posterior(self, data: Tensor, covariates: Tensor, count: int) -> Values:
        raise NotImplementedError

    def _particles(self, count: int) -> ppl.plate:
        return ppl.plate("particles", count, dim=-1 - self.max_plate_nesting)

    @torch.no_grad()
    def forward(
        self, data: Tensor, covariates: Tensor, num_samples: int, batch_size: int | None = None
    ) -> Tensor:
        """Draws the steps that ``covariates`` has beyond ``data``, ``batch_size`` draws at a time.

        The result has shape ``(num_samples, ..., future steps, outputs)``.
        """
        check_series(data, covariates)
        steps, batch_size = data.shape[-2], num_samples if batch_size is None else batch_size
        if steps == covariates.shape[-2] or min(num_samples, batch_size) < 1:
            raise ValueError(
                f"A forecast needs covariates that run on past the data's {steps} steps, and a "
                f"positive num_samples and batch_size, but got {covariates.shape[-2]} steps, "
                f"{num_samples} and {batch_size}."
            )
        past, batches = covariates[..., :steps, :], []
        for start in range(0, num_samples, batch_size):
            count = min(batch_size, num_samples - start)
            values = self._posterior(data, past, count)
            if self.time_reparam is not None:  # Only the model knows the way back to single steps.
                with poutine.trace() as tracer, _Continue(values, steps), self._particles(count):
                    self._fitted_model()(data, past)
                values = _values(tracer.trace)
                del values["residual"]
            with _Continue(values, steps), self._particles(count):
                batches.append(self.model(data, covariates))
        return torch.cat(batches)


class _InTime:
    """Chooses a reparameteriser for each continuous latent in the time plate."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind

    def __call__(self, site: Message) -> Any:
        dim = _time_dim(site)
        if dim is None or site["is_observed"] or site["fn"].support.is_discrete:
            return None
        return self.kind(dim, experimental_allow_batch=True)


class Forecaster(_Forecaster):
    """Fits ``model`` by SVI when it is made, and draws forecasts when it is called.

    ``losses`` holds the loss of each step, divided by the number of data.

    :param guide: by default, ``AutoNormal(model, init_loc_fn, init_scale, create_plates)``.
    :param optim: by default, ``ClippedAdam`` with the options that follow, whose rate falls by the
        factor ``learning_rate_decay`` over the whole fit.
    :param time_reparam: ``"haar"`` or ``"dct"`` fits latents in the time plate by their wavelets or
        frequencies, which suits an independent guide better.
    :param dct_gradients: stands for ``time_reparam="dct"`` with the default guide.
    :param subsample_aware: has no effect. In Pyro it tunes the optimizer.
    :param warm_start: starts the default guide at a stored fit to the first steps of these data.
    :param log_every: how many steps lie between the losses that are logged, at level INFO.
    """

    def __init__(
        self,
        model: ForecastingModel,
        data: Tensor,
        covariates: Tensor,
        *,
        guide: Any = None,
        init_loc_fn: Callable[..., Any] = init_to_sample,
        init_scale: float = 0.1,
        create_plates: Callable[..., Any] | None = None,
        optim: Any = None,
        learning_rate: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.99),
        learning_rate_decay: float = 0.1,
        clip_norm: float = 10.0,
        time_reparam: str | None = None,
        dct_gradients: bool = False,
        subsample_aware: bool = False,
        num_steps: int = 1001,
        num_particles: int = 1,
        vectorize_particles: bool = True,
        warm_start: bool = False,
        log_every: int = 100,
    ) -> None:
        if dct_gradients and guide is None:
            time_reparam = time_reparam or "dct"
        super().__init__(model, data, covariates, time_reparam)
        fitted = self._fitted_model()
        if guide is None:
            guide = AutoNormal(
                fitted, init_loc_fn=init_loc_fn, init_scale=init_scale, create_plates=create_plates
            )
            if warm_start:
                _start_from_store(guide, data, covariates, is_in_time=time_reparam is None)
        decay = learning_rate_decay ** (1 / max(num_steps, 1))
        options = {"lr": learning_rate, "betas": betas, "lrd": decay, "clip_norm": clip_norm}
        elbo = Trace_ELBO(num_particles, vectorize_particles=vectorize_particles)
        svi = SVI(fitted, guide, ppl.optim.ClippedAdam(options) if optim is None else optim, elbo)
        losses = svi.run(num_steps, data, covariates, progress_bar=False).losses / data.numel()
        self.guide, self.losses = guide, losses.tolist()
        for step in range(0, num_steps, log_every) if log_every else ():
            logging.getLogger(__name__).info("step %4d loss = %.6g", step, self.losses[step])
        if getattr(guide, "create_plates", None) is not None:
            guide.create_plates = _Whole(guide.create_plates)
        with poutine.block():
            values = _values(poutine.trace(guide).get_trace(data, covariates))
        self._survey(data, covariates, values)

    def _posterior(self, data: Tensor, covariates: Tensor, count: int) -> Values:
        with poutine.block(), poutine.trace() as tracer, self._particles(count):
            self.guide(data, covariates)
        return _values(tracer.trace)


class _Whole:
    """Makes the plates of ``create_plates`` without minibatches, since forecasts need all rows."""

    def __init__(self, create_plates: Callable[..., Any]) -> None:
        self.create_plates = create_plates

    def __call__(self, *args: Any) -> list[ppl.plate]:
        with poutine.block():
            made = self.create_plates(*args)
        plates = made if isinstance(made, list | tuple) else [made]
        return [ppl.plate(each.name, each.size, dim=each.dim) for each in plates]


@torch.no_grad()
def _start_from_store(
    guide: AutoNormal, data: Tensor, covariates: Tensor, is_in_time: bool
) -> None:
    """Sets the guide up afresh, and copies stored values to the first steps of its parameters."""
    store, prefix = ppl.get_param_store(), f"{type(guide).__name__}."
    stored = {name: leaf for name, leaf in store.named_parameters() if name.startswith(prefix)}
    for name in stored:
        del store[name]
    with poutine.block(), torch.enable_grad():
        guide(data, covariates)
    for name, leaf in store.named_parameters():
        if (old := stored.get(name)) is not None and old.dim() == leaf.dim():
            start = leaf[tuple(map(slice, old.shape))] if is_in_time else leaf
            if start.shape == old.shape:
                start.copy_(old)


class HMCForecaster(_Forecaster):
    """Like :class:`Forecaster`, with draws from NUTS. ``mcmc`` holds the run, for its diagnostics.

    :param dense_mass: adapts a full mass matrix, and not a diagonal one.
    """

    def __init__(
        self,
        model: ForecastingModel,
        data: Tensor,
        covariates: Tensor | None = None,
        *,
        num_warmup: int = 1000,
        num_samples: int = 1000,
        num_chains: int = 1,
        time_reparam: str | None = None,
        dense_mass: bool = False,
        jit_compile: bool | None = None,
        max_tree_depth: int = 10,
    ) -> None:
        covariates = data[..., :0] if covariates is None else covariates
        super().__init__(model, data, covariates, time_reparam)
        kernel = NUTS(
            self._fitted_model(),
            full_mass=dense_mass,
            jit_compile=jit_compile,
            max_tree_depth=max_tree_depth,
        )
        self.mcmc = MCMC(kernel, num_samples, num_warmup, num_chains=num_chains)
        self.mcmc.run(data, covariates)
        draws = self.mcmc.get_samples()
        self._draws, self._count = {}, num_samples * num_chains
        for site in self._survey(data, covariates, {name: x[0] for name, x in draws.items()}):
            if site["name"] in draws:
                padding = [1] * (self.max_plate_nesting - len(site["fn"].batch_shape))
                self._draws[site["name"]] = draws[site["name"]].unflatten(0, (-1, *padding))

    def _posterior(self, data: Tensor, covariates: Tensor, count: int) -> Values:
        chosen = torch.randperm(max(count, self._count))[:count] % self._count
        return {name: draws[chosen] for name, draws in self._draws.items()}
