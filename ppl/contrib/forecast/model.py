"""Models that can score the past of a series, or draw its future."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributions as td
from torch import Tensor

import ppl
import ppl.distributions as dist
from ppl.distributions.util import broadcast_shape, sum_rightmost
from ppl.nn import PyroModule

TIME = "time"


@dataclass
class _Call:
    data: Tensor
    duration: int
    plate: ppl.plate | None = None
    forecast: Tensor | None = None


class ForecastingModel(PyroModule):
    """The base of models of a series, whose data have shape ``(..., steps, outputs)``.

    Calling it with covariates that run on past the data returns a draw of the remaining steps.
    """

    _call: _Call | None = None

    def model(self, zero_data: Tensor, covariates: Tensor) -> Any:
        """Subclasses define this, and call :meth:`predict` in it once.

        Latents that vary in time must be drawn inside :attr:`time_plate`.

        :param zero_data: zeros like the data, with as many steps as ``covariates``.
        """
        raise NotImplementedError(f"{type(self).__name__} must define model().")

    def forward(self, data: Tensor, covariates: Tensor) -> Tensor:
        check_series(data, covariates)
        duration, outer = covariates.shape[-2], self._call
        self._call = call = _Call(data, duration)
        try:
            self.model(
                data.new_zeros(()).expand(*data.shape[:-2], duration, data.shape[-1]), covariates
            )
        finally:
            self._call = outer
        if call.forecast is None:
            raise ValueError(f"{type(self).__name__}.model must call self.predict().")
        return call.forecast

    def _current(self) -> _Call:
        if self._call is None:
            raise RuntimeError("Call the ForecastingModel itself, and not its model method.")
        return self._call

    @property
    def time_plate(self) -> ppl.plate:
        """The plate of all steps, past and future, at ``dim=-1``. Other plates go to its left."""
        call = self._current()
        if call.plate is None:
            call.plate = ppl.plate(TIME, call.duration, dim=-1)
        return call.plate

    def predict(self, noise_dist: Any, prediction: Tensor) -> None:
        """States that the data are ``prediction`` plus noise, at the site ``"residual"``.

        Call it outside :attr:`time_plate`, and inside the plates of the data's other dims.

        :param noise_dist: a distribution of numbers or of vectors, drawn anew at each step, or one
            of a whole series, such as a ``GaussianHMM``.
        """
        call = self._current()
        if call.forecast is not None:
            raise ValueError(f"{type(self).__name__}.model must call self.predict() only once.")
        # The residual keeps a batch dim of size 1 for time, so that every plate keeps its dim.
        data = ppl.subsample(call.data.unsqueeze(-3), event_dim=2)
        seen, steps = data.shape[-2], (call.duration, data.shape[-1])
        if len(noise_dist.event_shape) > 2 or not all(
            size in (1, needed)
            for shape in (prediction.shape, noise_dist.batch_shape + noise_dist.event_shape)
            for size, needed in zip(reversed(shape), reversed(steps), strict=False)
        ):
            raise ValueError(
                f"The prediction and the noise need shapes that end in (steps, outputs) = {steps}, "
                f"but have {tuple(prediction.shape)} and {tuple(noise_dist.shape())}. For one "
                "output, add a last dim with .unsqueeze(-1)."
            )
        prediction = prediction.expand(*prediction.shape[:-2], *steps).unsqueeze(-3)
        noise_dist = _Steps(noise_dist, steps)
        residual = data - prediction[..., :seen, :]
        if seen == call.duration:
            ppl.sample("residual", noise_dist, obs=residual)
            call.forecast = data.squeeze(-3)[..., :0, :]
        else:
            batch_shape = broadcast_shape(noise_dist.batch_shape, residual.shape[:-2])
            fn = noise_dist.fn.expand(batch_shape[:-1] + steps[: noise_dist.summed])
            fn = _future(fn, residual.squeeze(-3))
            noise = ppl.sample("residual", _Steps(fn, steps))
            future = noise[..., seen - call.duration :, :] + prediction[..., seen:, :]
            call.forecast = future.squeeze(-3)


def check_series(data: Tensor, covariates: Tensor) -> None:
    if not (isinstance(data, Tensor) and isinstance(covariates, Tensor)):
        raise TypeError(
            f"The data and covariates must be tensors, but are {type(data).__name__} and "
            f"{type(covariates).__name__}. Convert them with torch.tensor(..., dtype=torch.float)."
        )
    if min(data.dim(), covariates.dim()) < 2 or covariates.shape[-2] < data.shape[-2]:
        raise ValueError(
            "Time is dim -2 of the data and of the covariates, which must cover all the data, but "
            f"their shapes are {tuple(data.shape)} and {tuple(covariates.shape)}. Give one series "
            "a last dim of size 1. For no covariates, pass torch.empty(steps, 0)."
        )


def _future(fn: Any, past: Tensor) -> Any:
    """A distribution whose last steps are distributed as those of ``fn`` are, given ``past``."""
    if hasattr(fn, "prefix_condition"):
        return fn.prefix_condition(past)
    inner = fn
    while isinstance(inner, td.Independent | dist.MaskedDistribution | dist.ExpandedDistribution):
        inner = inner.base_dist
    if len(inner.event_shape) < 2:
        return fn
    raise NotImplementedError(
        f"Forecasting needs the future of the noise given its past, but {type(inner).__name__} has "
        "no method prefix_condition(data)."
    )


class _Steps(dist.TorchDistribution):
    """``fn`` as a distribution of series, with a last batch dim of size 1 in place of time."""

    def __init__(self, fn: Any, steps: tuple[int, int]) -> None:
        self.summed = 2 - len(fn.event_shape)
        leading = fn.batch_shape[: max(len(fn.batch_shape) - self.summed, 0)]
        self.fn, self.has_rsample = fn.expand(leading + steps[: self.summed]), fn.has_rsample
        super().__init__(
            (*leading, 1), (*steps[: self.summed], *fn.event_shape), validate_args=False
        )

    @property
    def support(self) -> Any:
        return dist.constraints.independent(self.fn.support, self.summed)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.fn.sample(torch.Size(sample_shape)).unsqueeze(-3)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.fn.rsample(torch.Size(sample_shape)).unsqueeze(-3)

    def log_prob(self, value: Tensor) -> Tensor:
        return sum_rightmost(self.fn.log_prob(value.squeeze(-3)), self.summed).unsqueeze(-1)
