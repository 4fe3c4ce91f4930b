"""Time derivatives of two regression scores, compiled against eager torch."""

from collections.abc import Callable

import torch
import torch.distributions as td
from compare import steady_step
from torch.autograd import functional

from ppl.compiler import jit

TASKS = ("vjp", "jvp", "vhp", "hvp", "jacobian", "hessian")
torch.manual_seed(0)
X, Y = torch.rand(10, 11, dtype=torch.float64), torch.rand(10, 1, dtype=torch.float64)


def simple_regression(beta: torch.Tensor) -> torch.Tensor:
    likelihood = td.Bernoulli(logits=X @ beta[:, None], validate_args=False)
    return likelihood.log_prob(Y).sum() + td.Normal(0.0, 1.0).log_prob(beta).sum()


def robust_regression(packed: torch.Tensor) -> torch.Tensor:
    nu, log_sigma, beta = packed[0], packed[1:11, None], packed[11:, None]
    sigma = log_sigma.exp()
    return (
        td.StudentT(nu, X @ beta, sigma).log_prob(Y).sum()
        + td.Gamma(0.5, 0.25).log_prob(nu)
        + (td.Exponential(0.5).log_prob(sigma) + log_sigma).sum()
        + td.Normal(0.5, 0.75).log_prob(beta).sum()
    )


def derivative(score: Callable, task: str) -> Callable:
    method = getattr(functional, task)
    if task in ("jvp", "vhp", "hvp"):
        return lambda point, vector: method(score, point, vector)
    return lambda point, vector: method(score, point)


def seconds_per_call(function: Callable, point: torch.Tensor, vector: torch.Tensor) -> float:
    def advance(calls: int) -> None:
        for _ in range(calls):
            function(point, vector)

    advance(1)
    return steady_step(advance)


def main() -> None:
    print(f"{'µs a call':30}{'eager':>10}{'compiled':>10}{'ratio':>8}")
    for score, size in ((simple_regression, 11), (robust_regression, 22)):
        args = 0.2 + 1.8 * torch.rand(2, size, dtype=torch.float64)
        for task in TASKS:
            function = derivative(score, task)
            eager, fast = (seconds_per_call(f, *args) for f in (function, jit(function, True)))
            name = f"{score.__name__} {task}"
            print(f"{name:30}{eager * 1e6:10.1f}{fast * 1e6:10.1f}{eager / fast:8.0f}", flush=True)


if __name__ == "__main__":
    main()
