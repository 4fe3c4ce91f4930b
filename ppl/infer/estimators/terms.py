"""What each site adds to an ELBO and to its gradient."""

import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ppl.distributions import Delta
from ppl.infer.tracing.runner import Run
from ppl.infer.tracing.scoring import log_density, scaled, score_parts
from ppl.infer.tracing.sites import plates_of, unwrap
from ppl.ops.factors import PlateDim
from ppl.poutine.observations import diagnose_data
from ppl.poutine.runtime import Message
from ppl.settings import validation_enabled
from ppl.util import user_stacklevel

Weight = Tensor | float | None  # None is a weight of 1.


class Term(NamedTuple):
    """The ELBO gains ``sign * value``, which is scaled, masked and shaped like the plates."""

    site: Message
    value: Tensor
    sign: int
    score: Tensor | None = None  # The log density of a draw that has no pathwise gradient.

    def signed(self) -> Tensor:
        return self.value if self.sign > 0 else -self.value


def gradient_only(tensor: Tensor) -> Tensor:
    """Returns zeros that have the gradient of ``tensor``."""
    return torch.where(tensor.isfinite(), tensor - tensor.detach(), 0.0)


def weigh(value: Tensor, weight: Weight) -> Tensor:
    """Multiplies by the KL weight. A weight of 0 gives 0, even for an infinite value."""
    if weight is None:
        return value
    if isinstance(weight, Tensor):
        weight = weight.to(value.dtype, copy=True)  # It may move on before the backward pass.
        return torch.where(weight == 0, 0.0, value) * weight
    return value * weight if weight else value.nan_to_num() * 0.0


def is_prior_draw(site: Message, run: Run) -> bool:
    """Whether the prior stood in for the guide, so that the two densities cancel."""
    return site["name"] in run.unguided and not isinstance(unwrap(site["fn"]), Delta)


def model_term(site: Message, run: Run, kl_weight: Weight) -> Term:
    """Returns log p of a site."""
    if is_prior_draw(site, run):
        log_prob, score, _ = score_parts(site)
        return Term(site, torch.zeros_like(log_prob), 1, _tensor_or_none(score))
    value = scaled(log_density(site), site)
    return Term(site, value if site["is_observed"] else weigh(value, kl_weight), 1)


def guide_term(site: Message, kl_weight: Weight, full_gradient: bool = False) -> Term:
    """Returns -log q of a site.

    Without a pathwise draw, the gradient of log q has mean zero and is only noise, so it is
    left out unless ``full_gradient`` is set.
    """
    value, score, entropy_term = score_parts(site)
    if entropy_term is not value and not full_gradient:
        value = value.detach()
        if isinstance(entropy_term, Tensor):
            value = value + gradient_only(entropy_term)
    value = weigh(scaled(value, site), kl_weight)
    return Term(site, value, -1, _tensor_or_none(score))


def _tensor_or_none(score: Tensor | float) -> Tensor | None:
    return score if isinstance(score, Tensor) and score.requires_grad else None


def sum_entries(tensors: Iterable[Tensor]) -> Tensor:
    """Returns the sum of all entries of ``tensors``."""
    first, *rest = [x.sum() if x.dim() else x for x in tensors] or [torch.zeros((), device="cpu")]
    return sum(rest, first)


def add_up(terms: Sequence[Term]) -> Tensor:
    """Returns the sum of all entries of ``terms``, with their signs."""
    gains = sum_entries(term.value for term in terms if term.sign > 0)
    losses = [term.value for term in terms if term.sign < 0]
    return gains - sum_entries(losses) if losses else gains


def sum_to_plates(tensor: Tensor, plates: Iterable[PlateDim]) -> Tensor:
    """Sums over every dim but those of ``plates``, and drops the dims to their left."""
    kept = {plate.dim for plate in plates}
    if not kept:
        return tensor.sum() if tensor.dim() else tensor
    dims = [dim for dim in range(-tensor.dim(), 0) if dim not in kept and tensor.shape[dim] != 1]
    tensor = tensor.sum(dims, keepdim=True) if dims else tensor
    return tensor.reshape(tensor.shape[min(kept) :])


class Costs:
    """Sums of ELBO terms, as seen from a site that is inside some plates.

    An entry of a plate cannot influence the plate's other entries, so leaving those out of its
    score-function term lowers the variance and keeps the mean (Rao-Blackwellisation).
    """

    def __init__(self, costs: Iterable[tuple[Tensor, frozenset[PlateDim]]]) -> None:
        self._by_plates: dict[frozenset[PlateDim], Tensor] = {}
        self._seen_from: dict[frozenset[PlateDim], Tensor] = {}
        for cost, plates in costs:
            cost = sum_to_plates(cost.detach(), plates)
            earlier = self._by_plates.get(plates)
            self._by_plates[plates] = cost if earlier is None else earlier + cost

    @classmethod
    def of(cls, terms: Iterable[Term]) -> "Costs":
        return cls((term.signed(), plates_of(term.site)) for term in terms)

    def seen_from(self, plates: frozenset[PlateDim]) -> Tensor:
        if plates not in self._seen_from:
            first, *rest = (sum_to_plates(c, own & plates) for own, c in self._by_plates.items())
            self._seen_from[plates] = sum(rest, first)
        return self._seen_from[plates]


def warn_if_invalid(total: Tensor, terms: Iterable[Term]) -> None:
    """With validation on, names the sites that made an ELBO estimate NaN or +inf."""
    if not validation_enabled() or total.detach() < torch.inf:
        return
    faulty = [term.site for term in terms if not term.signed().detach().sum() < torch.inf]
    for site in faulty:
        if problem := diagnose_data(site):
            raise ValueError(problem)
    names = ", ".join(dict.fromkeys(repr(site["name"]) for site in faulty))
    source = f"the log density at site {names}"
    warnings.warn(
        f"Encountered {'NaN' if total.isnan() else '-inf'} in the loss, from "
        f"{source if faulty else 'an overflow in the sum over sites'}. Check the parameters and "
        "values there.",
        stacklevel=user_stacklevel(),
    )
