"""Moves a site to another basis, such as the frequencies of a series."""

from contextlib import ExitStack
from typing import Any

import torch.distributions as td
from torch import Tensor

from ppl.distributions import Independent, TransformedDistribution
from ppl.distributions.shapes import pad_rightmost
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution
from ppl.distributions.transforms import DiscreteCosineTransform, HaarTransform
from ppl.infer.density.supports import bijection
from ppl.infer.reparam.reparam import (
    Reparam,
    ReparamMessage,
    ReparamResult,
    derived,
    sample_auxiliary,
    unchanged,
)
from ppl.poutine.broadcast_messenger import BroadcastMessenger
from ppl.poutine.plate_messenger import block_plate
from ppl.poutine.runtime import apply_stack, new_message


class _Padded(TorchDistribution):
    """``fn`` with ``count`` more batch dims of size 1 on the right."""

    def __init__(self, fn: td.Distribution, count: int) -> None:
        self.fn, self.count, self.has_rsample = fn, count, fn.has_rsample
        super().__init__((*fn.batch_shape, *[1] * count), fn.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.fn.support

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.fn.sample(sample_shape).reshape(self.shape(sample_shape))

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.fn.rsample(sample_shape).reshape(self.shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return pad_rightmost(
            self.fn.log_prob(_unpadded(value, self.count, self.event_dim)), self.count
        )


def _unpadded(value: Tensor, count: int, event_dim: int) -> Tensor:
    """Removes up to ``count`` dims of size 1 from the left of the event dims."""
    batch_dim = value.dim() - event_dim
    return value.reshape(value.shape[: max(0, batch_dim - count)] + value.shape[batch_dim:])


class UnitJacobianReparam(Reparam):
    """Draws ``<site>_<suffix>``, which is ``transform`` of the site's unconstrained value.

    Observed sites are left as they are.

    :param experimental_allow_batch: lets the transform reach into the site's batch dims. The new
        site then lies outside their plates, which cannot be subsampled.
    """

    def __init__(
        self,
        transform: td.Transform,
        suffix: str = "transformed",
        *,
        experimental_allow_batch: bool = False,
    ) -> None:
        self.transform, self.suffix = transform, suffix
        self.experimental_allow_batch = experimental_allow_batch

    def apply(self, msg: ReparamMessage) -> ReparamResult:
        name, start, fn = msg["name"], msg["value"], msg["fn"]
        if msg["is_observed"]:
            return unchanged(msg)
        if fn.support.is_discrete:
            raise TypeError(f"{type(self).__name__} cannot transform the discrete site {name!r}.")
        event_dim, constrain = len(fn.event_shape), bijection(fn.support)
        reach = max(0, self.transform.domain.event_dim - event_dim)
        with ExitStack() as outside:
            shape = fn.batch_shape + fn.event_shape
            if reach:
                fn = self._leave_plates(name, fn, reach, outside)
                shape, batch = fn.batch_shape + fn.event_shape, fn.batch_shape[:-reach]
                # The plates that remain keep their dims, so those that were left keep their place.
                fn = _Padded(Independent(fn, reach), reach) if batch else Independent(fn, reach)
            moved = TransformedDistribution(fn, [constrain.inv, self.transform])
            if start is not None:
                outer = start.shape[: max(start.dim() - len(shape), 0)]
                start = start.expand(outer + shape).reshape(outer + fn.batch_shape + fn.event_shape)
                start = self.transform(constrain.inv(start))
            free = sample_auxiliary(
                f"{name}_{self.suffix}",
                moved,
                moved.batch_shape + moved.event_shape,
                len(moved.event_shape),
                start,
            )
        value = constrain(self.transform.inv(free))
        return derived(_unpadded(value, reach, event_dim + reach), event_dim)

    def _leave_plates(
        self, name: str, fn: td.Distribution, reach: int, outside: ExitStack
    ) -> td.Distribution:
        """Steps out of the last ``reach`` batch dims, and expands ``fn`` as the plates would."""
        if not self.experimental_allow_batch:
            raise ValueError(
                f"{type(self).__name__} would mix the batch entries of site {name!r}. Declare them "
                "as one event with .to_event(), or pass experimental_allow_batch=True."
            )
        site = new_message("inspect", name, fn, value=True, infer={"_do_not_trace": True})
        apply_stack(site)  # This gathers the plates, masks and scales on both sides of the handler.
        site["done"] = False
        BroadcastMessenger._pyro_sample(site)
        plates = [each for each in site["cond_indep_stack"] if each.dim and each.dim >= -reach]
        weights = [each for each in (site["mask"], site["scale"]) if isinstance(each, Tensor)]
        if (
            len(site["fn"].batch_shape) < reach
            or any(plate.size != plate.full_size for plate in plates)
            or any(each.shape[-reach:].numel() > 1 for each in weights)
        ):
            raise ValueError(
                f"{type(self).__name__} mixes the last {reach} batch dims of site {name!r}, so it "
                "needs them to exist, and to be neither subsampled, masked nor scaled."
            )
        for plate in plates:
            outside.enter_context(block_plate(dim=plate.dim))
        return site["fn"]


class HaarReparam(UnitJacobianReparam):
    """Draws ``<site>_haar``, the wavelet coefficients of a series along ``dim``.

    They are often much less correlated in the posterior than its steps are.
    """

    def __init__(
        self, dim: int = -1, flip: bool = False, *, experimental_allow_batch: bool = False
    ) -> None:
        transform = HaarTransform(dim, flip)
        super().__init__(transform, "haar", experimental_allow_batch=experimental_allow_batch)


class DiscreteCosineReparam(UnitJacobianReparam):
    """Like :class:`HaarReparam`, with ``<site>_dct``. Use ``smooth=1`` for a random walk."""

    def __init__(
        self, dim: int = -1, smooth: float = 0.0, *, experimental_allow_batch: bool = False
    ) -> None:
        transform = DiscreteCosineTransform(dim, smooth)
        super().__init__(transform, "dct", experimental_allow_batch=experimental_allow_batch)
