"""The No-U-Turn sampler."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ppl.common.messages import check_count
from ppl.infer.density.initialization import InitFn, init_to_uniform
from ppl.infer.density.log_density import Params
from ppl.infer.density.problem import Transforms
from ppl.infer.mcmc.hmc import HMC, FullMass
from ppl.infer.tracing.runner import Model

__all__ = ["NUTS"]

_DEEPEST = 60  # Steps are counted in 64 bits.


class NUTS(HMC):
    """HMC that doubles each trajectory until it turns back, or ``max_tree_depth`` times.

    :param use_multinomial_sampling: False picks the draw by slice sampling instead.

    The other arguments are those of :class:`HMC`.
    """

    def __init__(
        self,
        model: Model | None = None,
        potential_fn: Callable[[Params], Tensor] | None = None,
        step_size: float = 1,
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        full_mass: FullMass = None,
        use_multinomial_sampling: bool = True,
        transforms: Transforms | None = None,
        max_plate_nesting: int | None = None,
        jit_compile: bool | None = None,
        jit_options: dict[str, Any] | None = None,
        ignore_jit_warnings: bool = False,
        target_accept_prob: float = 0.8,
        max_tree_depth: int = 10,
        init_strategy: InitFn = init_to_uniform,
        *,
        recentre: bool = False,
    ) -> None:
        check_count("max_tree_depth", max_tree_depth, 1)
        super().__init__(
            model,
            potential_fn,
            step_size,
            adapt_step_size=adapt_step_size,
            adapt_mass_matrix=adapt_mass_matrix,
            full_mass=full_mass,
            transforms=transforms,
            max_plate_nesting=max_plate_nesting,
            jit_compile=jit_compile,
            jit_options=jit_options,
            ignore_jit_warnings=ignore_jit_warnings,
            target_accept_prob=target_accept_prob,
            init_strategy=init_strategy,
            recentre=recentre,
        )
        self._tuning = replace(
            self._tuning,
            max_depth=min(max_tree_depth, _DEEPEST),
            slices=not use_multinomial_sampling,
        )
