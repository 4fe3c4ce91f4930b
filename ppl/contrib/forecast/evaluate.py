"""Scores of forecasts, and backtesting. Draws lie along the first dim of ``pred``."""

import logging
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from torch import Tensor

import ppl
from ppl.contrib.forecast.forecaster import Forecaster
from ppl.contrib.forecast.model import ForecastingModel, check_series
from ppl.ops.stats import crps_empirical

__all__ = ["backtest", "eval_crps", "eval_mae", "eval_rmse"]


def _errors(pred: Tensor, truth: Tensor) -> Tensor:
    if pred.shape[1:] != (1,) * (pred.dim() - truth.dim() - 1) + truth.shape:
        raise ValueError(
            "pred must have a dim of draws and then the shape of truth, but they are "
            f"{tuple(pred.shape)} and {tuple(truth.shape)}."
        )
    return 1.0 * pred - truth


def eval_mae(pred: Tensor, truth: Tensor) -> float:
    """The mean absolute error of the median draw."""
    return _errors(pred, truth).median(0).values.abs().mean().item()


def eval_rmse(pred: Tensor, truth: Tensor) -> float:
    """The root mean square error of the mean draw."""
    return _errors(pred, truth).mean(0).square().mean().sqrt().item()


def eval_crps(pred: Tensor, truth: Tensor) -> float:
    """The mean continuous ranked probability score, which also judges the spread of the draws."""
    return crps_empirical(pred, truth).mean().item()


def backtest(
    data: Tensor,
    covariates: Tensor,
    model_fn: Callable[[], ForecastingModel],
    *,
    forecaster_fn: Callable[..., Any] = Forecaster,
    metrics: Mapping[str, Callable[[Tensor, Tensor], Any]] | None = None,
    transform: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
    train_window: int | None = None,
    min_train_window: int = 1,
    test_window: int | None = None,
    min_test_window: int = 1,
    stride: int = 1,
    seed: int = 1234567890,
    num_samples: int = 100,
    batch_size: int | None = None,
    forecaster_options: Mapping[str, Any] | Callable[..., Mapping[str, Any]] | None = None,
) -> list[dict[str, Any]]:
    """Fits steps ``t0:t1`` and scores a forecast of ``t1:t2``, for every ``stride``-th ``t1``.

    Each fit starts from ``seed`` and, without ``warm_start``, from an empty parameter store.
    Returns a dict for each: the three times, each metric, the seconds taken, and scalar ``params``.

    :param metrics: functions of the draws and the truth; by default, "mae", "rmse" and "crps".
    :param transform: maps the draws and the truth to those that are scored.
    :param train_window: the steps to fit; by default all before ``t1``, from ``min_train_window``.
    :param test_window: the steps to score; by default all the rest, down to ``min_test_window``.
    :param forecaster_options: keywords for ``forecaster_fn``, or a function of ``t0``, ``t1`` and
        ``t2`` that returns them.
    """
    check_series(data, covariates)
    duration = data.shape[-2]
    first = min_train_window if train_window is None else train_window
    least = min_test_window if test_window is None else test_window
    if min(first, least, stride) < 1 or first + least > duration:
        raise ValueError(
            f"Backtesting needs a positive stride, and positive windows that fit in {duration} "
            f"steps, but got stride {stride}, {first} steps to fit and {least} to score."
        )
    if metrics is None:
        metrics = {"mae": eval_mae, "rmse": eval_rmse, "crps": eval_crps}
    results = []
    for t1 in range(first, duration - least + 1, stride):
        t0 = 0 if train_window is None else t1 - train_window
        t2 = duration if test_window is None else t1 + test_window
        given = forecaster_options or {}
        options = given(t0=t0, t1=t1, t2=t2) if callable(given) else given
        if not options.get("warm_start"):
            ppl.clear_param_store()
        elif train_window is not None:
            raise ValueError(
                "warm_start needs every fit to begin at step 0: leave train_window out."
            )
        logging.getLogger(__name__).info("Fitting steps %d:%d, to forecast %d:%d", t0, t1, t1, t2)
        ppl.set_rng_seed(seed)
        past, started = data[..., t0:t1, :], perf_counter()
        forecaster = forecaster_fn(model_fn(), past, covariates[..., t0:t1, :], **options)
        fitted = perf_counter()
        pred = forecaster(
            past, covariates[..., t0:t2, :], num_samples=num_samples, batch_size=batch_size
        )
        del forecaster  # Its modules would keep their claim on the stored parameters.
        result: dict[str, Any] = {
            "t0": t0,
            "t1": t1,
            "t2": t2,
            "seed": seed,
            "num_samples": num_samples,
        }
        result |= {"train_walltime": fitted - started, "test_walltime": perf_counter() - fitted}
        result["params"] = {k: x.item() for k, x in ppl.get_param_store().items() if x.numel() == 1}
        scored = pred, data[..., t1:t2, :]
        scored = scored if transform is None else transform(*scored)
        results.append(result | {name: metric(*scored) for name, metric in metrics.items()})
    return results
