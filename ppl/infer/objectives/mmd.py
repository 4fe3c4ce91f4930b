"""The ELBO with a maximum mean discrepancy in place of its KL term (Zhao, Song and Ermon 2017)."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ppl.distributions.shapes import pad_rightmost
from ppl.distributions.util import scale_and_mask
from ppl.infer.elbo import ELBO
from ppl.infer.estimators.terms import add_up, model_term, warn_if_invalid
from ppl.infer.objectives.by_particle import particle_rows, refuse_elbo_options, require_pathwise
from ppl.infer.tracing.runner import Runner
from ppl.poutine.runtime import Message

__all__ = ["Trace_MMD"]

Kernel = Callable[[Tensor, Tensor], Tensor]
_T = TypeVar("_T")


class _Particles(NamedTuple):
    log_likelihood: Tensor
    posterior: dict[str, Tensor]  # For each latent, a row for each particle.
    prior: dict[str, Tensor]


class Trace_MMD(ELBO):
    """The loss ``-E log p(x | z) + mmd_scale * MMD(q(z), p(z))``, with a term for each latent.

    All entries of a latent, those in plates too, form one point, so the discrepancy is estimated
    from ``num_particles`` points of the guide and as many of the prior. The guide must be
    reparameterised. The other arguments are those of :class:`ELBO`.

    :param kernel: gives the Gram matrix of two matrices of points, as the kernels of
        ``ppl.contrib.gp`` do. Like ``mmd_scale``, it may be a dict by the latents' names.
    """

    def __init__(
        self,
        kernel: Kernel | Mapping[str, Kernel],
        mmd_scale: float | Mapping[str, float] = 1,
        num_particles: int = 10,
        max_plate_nesting: float | None = math.inf,
        max_iarange_nesting: int | None = None,
        vectorize_particles: bool = True,
        strict_enumeration_warning: bool = True,
        ignore_jit_warnings: bool = False,
        retain_graph: bool | None = None,
    ) -> None:
        if not all(map(callable, kernel.values() if isinstance(kernel, Mapping) else [kernel])):
            raise TypeError(f"kernel must be a kernel or a dict of kernels, but got {kernel!r}.")
        super().__init__(
            num_particles,
            max_plate_nesting,
            max_iarange_nesting,
            vectorize_particles,
            strict_enumeration_warning,
            ignore_jit_warnings,
            retain_graph=retain_graph,
        )
        self.kernel, self.mmd_scale = kernel, mmd_scale

    def _estimate(self, program: Runner) -> _Particles:
        refuse_elbo_options(self)
        run = program.run(share_minibatch=True)
        require_pathwise(self, run)
        terms = [model_term(site, run, None) for site in run.model.values() if site["is_observed"]]
        warn_if_invalid(likelihood := add_up(terms), terms)
        latents = {name: site for name, site in run.model.items() if not site["is_observed"]}
        prior = program.run_prior()
        return _Particles(
            likelihood,
            {name: _points(site, program) for name, site in latents.items()},
            {name: _points(site, program) for name, site in prior.items() if name in latents},
        )

    def _combine(self, estimates: list[_Particles]) -> Tensor:
        total = super()._combine([particles.log_likelihood for particles in estimates])
        names = estimates[0].posterior.keys()
        for side in (side for particles in estimates for side in particles[1:]):
            assert isinstance(side, dict)
            if uneven := sorted(side.keys() ^ names):
                raise ValueError(f"Trace_MMD needs sites {uneven} to occur in every run.")
        for name in names:
            q = torch.cat([particles.posterior[name] for particles in estimates])
            p = torch.cat([particles.prior[name] for particles in estimates])
            kernel: Any = _for_site("kernel", self.kernel, name)
            discrepancy = kernel(q, q).mean() + kernel(p, p).mean() - 2 * kernel(q, p).mean()
            total = total - _for_site("mmd_scale", self.mmd_scale, name) * discrepancy
        return total


def _points(site: Message, program: Runner) -> Tensor:
    mask, event_dim = site["mask"], len(site["fn"].event_shape)
    mask = pad_rightmost(mask, event_dim) if isinstance(mask, Tensor) else mask
    return particle_rows(scale_and_mask(site["value"], mask=mask), program, event_dim)


def _for_site(option: str, given: _T | Mapping[str, _T], name: str) -> _T:
    if not isinstance(given, Mapping):
        return given
    if name not in given:
        raise ValueError(f"Trace_MMD's {option} has no entry for site {name!r}. Add one.")
    return given[name]
