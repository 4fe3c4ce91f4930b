"""Tools for series: seasons, convolution, and changes of basis."""

import math
from typing import Any, cast

import torch
from torch import Tensor

__all__ = [
    "convolve",
    "dct",
    "haar_transform",
    "idct",
    "inverse_haar_transform",
    "periodic_cumsum",
    "periodic_features",
    "periodic_repeat",
    "safe_normalize",
]


def periodic_repeat(tensor: Tensor, size: int, dim: int) -> Tensor:
    """Repeats ``tensor`` along ``dim`` until it has ``size`` entries there."""
    return tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])


def periodic_cumsum(tensor: Tensor, period: int, dim: int) -> Tensor:
    """Adds to each entry along ``dim`` all those that are whole periods before it."""
    if period < 1:
        raise ValueError(f"The period must be a positive integer, but got {period}.")
    series, size = tensor.movedim(dim, -1), tensor.shape[dim]
    rounds = torch.nn.functional.pad(series, (0, -size % period)).unflatten(-1, (-1, period))
    return rounds.cumsum(-2).flatten(-2)[..., :size].movedim(-1, dim)


def periodic_features(
    duration: int, max_period: float | None = None, min_period: float | None = None, **options: Any
) -> Tensor:
    """Covariates for a season of any shape, with a row for each of ``duration`` steps.

    The columns are the cosines, and then minus the sines, of the periods ``max_period / k`` for
    ``k = 1, 2, ...`` that exceed ``min_period``. These default to ``duration`` and 2.

    :param options: the ``dtype`` and ``device`` of the result.
    """
    max_period = duration if max_period is None else max_period
    min_period = 2 if min_period is None else min_period
    if not 2 <= min_period <= max_period:
        raise ValueError(
            f"periodic_features needs 2 <= min_period <= max_period, but got {min_period} and "
            f"{max_period}."
        )
    exact: Any = {"dtype": torch.float64, "device": "cpu"}
    harmonics = torch.arange(1, math.ceil(max_period / min_period), **exact)
    angles = torch.arange(duration, **exact).outer(harmonics) * (2 * math.pi / max_period)
    return torch.cat([angles.cos(), -angles.sin()], -1).to(torch.empty(0, **options))


def convolve(signal: Tensor, kernel: Tensor, mode: str = "full") -> Tensor:
    """Convolves along the last dim as ``numpy.convolve`` does. The other dims broadcast."""
    short, long = sorted([signal.shape[-1], kernel.shape[-1]])
    sizes = {"full": long + short - 1, "same": long, "valid": long - short + 1}
    if mode not in sizes:
        raise ValueError(f"The mode is 'full', 'same' or 'valid', but got {mode!r}.")
    padded = 1 << sizes["full"].bit_length()
    spectrum = torch.fft.rfft(signal, padded) * torch.fft.rfft(kernel, padded)
    start = (sizes["full"] - sizes[mode]) // 2
    return torch.fft.irfft(spectrum, padded).narrow(-1, start, sizes[mode])


def _half_shift(series: Tensor) -> tuple[Tensor, Tensor]:
    """For each frequency, the angle of half a step, and the norm of its mirrored wave."""
    size = series.shape[-1]
    frequencies = torch.arange(size, dtype=series.dtype, device=series.device)
    norms = ((1 + (frequencies == 0)).to(series.dtype) * (2 * size)).sqrt()
    return frequencies * (math.pi / (2 * size)), norms


def _by_fft(x: Tensor, is_inverse: bool) -> Tensor:
    (angles, norms), size = _half_shift(x), x.shape[-1]
    if is_inverse:
        spectrum = torch.polar(norms, angles) * x
        return torch.fft.irfft(spectrum, 2 * size)[..., :size].contiguous()
    spectrum = torch.fft.rfft(torch.cat([x, x.flip(-1)], -1))[..., :-1]
    return (spectrum * torch.polar(1 / norms, -angles)).real.contiguous()


def _keep_direction(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
    ctx.is_inverse = inputs[1]


# An operator of its own, as the compiler has no complex numbers. Its transpose is its inverse.
_LIBRARY = torch.library.Library("ppl", "FRAGMENT")
_LIBRARY.define("dct(Tensor x, bool is_inverse) -> Tensor")
_LIBRARY.impl("dct", _by_fft, "CompositeExplicitAutograd")
_DCT = torch.ops.ppl.dct.default
torch.library.register_autograd(
    _DCT,
    lambda ctx, grad: (_DCT(grad, not ctx.is_inverse), None),
    setup_context=_keep_direction,
    lib=_LIBRARY,
)


def dct(x: Tensor, dim: int = -1) -> Tensor:
    """The orthonormal discrete cosine transform of type II."""
    return cast(Tensor, _DCT(x.movedim(dim, -1), False).movedim(-1, dim))


def idct(x: Tensor, dim: int = -1) -> Tensor:
    """The inverse of :func:`dct`."""
    return cast(Tensor, _DCT(x.movedim(dim, -1), True).movedim(-1, dim))


def haar_transform(x: Tensor) -> Tensor:
    """The orthonormal Haar wavelet transform of the last dim, coarse scales first.

    An entry that is left without a partner at some scale is kept as it is.
    """
    paired = x.shape[-1] // 2 * 2
    if not paired:
        return x
    left, right = (x[..., :paired] * math.sqrt(0.5)).unflatten(-1, (-1, 2)).unbind(-1)
    return torch.cat([haar_transform(left + right), left - right, x[..., paired:]], -1)


def inverse_haar_transform(x: Tensor) -> Tensor:
    """The inverse of :func:`haar_transform`."""
    half = x.shape[-1] // 2
    if not half:
        return x
    sums, differences = inverse_haar_transform(x[..., :half]), x[..., half : 2 * half]
    pairs = torch.stack([sums + differences, sums - differences], -1) * math.sqrt(0.5)
    return torch.cat([pairs.flatten(-2), x[..., 2 * half :]], -1)


def safe_normalize(x: Tensor, *, p: float = 2) -> Tensor:
    """Divides vectors along the last dim by their ``p``-norm. Zero becomes ``[1, 0, ...]``."""
    is_first = torch.arange(x.shape[-1], device=x.device) == 0
    x = torch.where((x == 0).all(-1, keepdim=True), is_first.to(x.dtype), x)
    return x / torch.linalg.vector_norm(x, p, dim=-1, keepdim=True)
