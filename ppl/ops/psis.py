"""The diagnostic of Pareto-smoothed importance sampling (Vehtari et al. 2024; Yao et al. 2018)."""

import math

from torch import Tensor

from ppl.ops.precision import in_float64
from ppl.ops.stats import fit_generalized_pareto


def pareto_khat(log_weights: Tensor) -> float:
    """The shape of the upper tail of importance weights. It is -inf if they have no tail."""
    ordered = in_float64(log_weights).nan_to_num(-math.inf, math.inf, -math.inf).sort().values
    if not ordered[-1].isfinite():
        return math.inf
    count = math.ceil(min(len(ordered) / 5, 3 * math.sqrt(len(ordered))))
    weights = (ordered[-count - 1 :] - ordered[-1]).exp()
    excess = weights[weights > weights[0]] - weights[0]
    if len(excess) >= 5 and not math.isnan(shape := fit_generalized_pareto(excess)[0]):
        return shape
    return -math.inf if weights[0] > 0.01 else math.inf  # The largest tie, or stand alone.


def effective_share(log_weights: Tensor) -> float:
    """The effective sample size of importance weights, as a share of their number."""
    weights = in_float64(log_weights).nan_to_num(-math.inf, math.inf, -math.inf).softmax(0)
    return float((1 / weights.square().sum() / len(weights)).nan_to_num())
