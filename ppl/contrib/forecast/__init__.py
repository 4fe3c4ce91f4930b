"""Forecasting: fit a model of a time series, draw its future, and score such forecasts."""

from ppl.contrib.forecast.evaluate import backtest, eval_crps, eval_mae, eval_rmse
from ppl.contrib.forecast.forecaster import Forecaster, HMCForecaster
from ppl.contrib.forecast.model import ForecastingModel

__all__ = [
    "Forecaster",
    "ForecastingModel",
    "HMCForecaster",
    "backtest",
    "eval_crps",
    "eval_mae",
    "eval_rmse",
]
