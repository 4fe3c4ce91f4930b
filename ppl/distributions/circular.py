"""Angles: the map that winds the real line round the circle."""

import math

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, transform_to
from torch.nn.functional import logsigmoid

from ppl.distributions import constraints

_TURN = 2 * math.pi
_WINDOW_TURNS = 3
_WINDOW_EDGE = 0.4  # Radians.


def wrap_angle(x: Tensor) -> Tensor:
    """The same angle between -pi and pi. One that is there already keeps all its digits."""
    return x - _TURN * (x.detach() / _TURN).round()


class WrapAngle(Transform):
    """Maps the line onto the circle, so that a sampler or a guide can pass from pi to -pi.

    Each angle has many preimages, and a density that repeated at all of them would be improper.
    In place of a Jacobian each therefore gets a share, and the shares of one angle add up to 1.
    They are equal over the middle turns of the line, and fade beyond.
    """

    domain = constraints.real
    codomain = constraints.circular
    sign = 1

    def _call(self, x: Tensor) -> Tensor:
        return wrap_angle(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return wrap_angle(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        # This is a difference of two sigmoids, whose sum over the turns telescopes.
        end = _WINDOW_TURNS * math.pi
        edges = logsigmoid((x + end) / _WINDOW_EDGE) + logsigmoid((end - x) / _WINDOW_EDGE)
        return edges - math.log(_WINDOW_TURNS)


def log_share_of_turn(x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    """The log chance that a normal variable is ``x``, given the angle that it wraps to."""
    scale = scale.clamp(min=torch.finfo(x.dtype).eps)  # A point estimate has a scale of 0.
    offset = wrap_angle(x - loc).unsqueeze(-1)
    steps = torch.arange(-3, 4, dtype=x.dtype, device=x.device)
    # The sum over turns converges quickly at a small scale, and its Fourier series at a large one.
    narrow, wide = scale.clamp(max=2).unsqueeze(-1), scale.clamp(min=2).unsqueeze(-1)
    by_turns = (((offset + _TURN * steps) / narrow).square() / -2).logsumexp(-1)
    waves = (((wide * steps).square() / -2).exp() * (offset * steps).cos()).sum(-1)
    by_waves = (waves * scale / math.sqrt(_TURN)).log()
    return ((x - loc) / scale).square() / -2 - torch.where(scale < 2, by_turns, by_waves)


@biject_to.register(constraints.circular)
@transform_to.register(constraints.circular)
def _to_circle(constraint: constraints.Constraint) -> Transform:
    return WrapAngle()
