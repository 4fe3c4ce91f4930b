"""Covariance functions, and ways to combine them.

A kernel is called as ``kernel(X, Z=None, diag=False)`` on inputs with one point in each row. It
gives the covariance of every row of ``X`` with every row of ``Z``, which defaults to ``X``, or with
``diag`` only the variances. Parameters that are not given start at 1.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppl.aliases import install_shadowed
from ppl.contrib.gp.parameterized import Parameterized, as_floats, positive
from ppl.distributions.util import eye_like

__all__ = [
    "RBF",
    "Brownian",
    "Combination",
    "Constant",
    "Coregionalize",
    "Cosine",
    "DotProduct",
    "Exponent",
    "Exponential",
    "Isotropy",
    "Kernel",
    "Linear",
    "Matern32",
    "Matern52",
    "Periodic",
    "Polynomial",
    "Product",
    "RationalQuadratic",
    "Sum",
    "Transforming",
    "VerticalScaling",
    "Warping",
    "WhiteNoise",
]

Start = Tensor | float | None
Dims = Sequence[int] | None

# Up to this many features, distances come from exact differences. A matrix product is quicker for
# more, but it loses digits where points are close together.
_FEW_FEATURES = 4


class Kernel(Parameterized):
    """The base of kernels; a subclass defines ``forward``.

    :param input_dim: the number of features that the kernel reads.
    :param active_dims: the columns that hold them; by default, the first ``input_dim``.
    """

    def __init__(self, input_dim: int, active_dims: Dims = None) -> None:
        super().__init__()
        self.input_dim = input_dim
        self.active_dims = list(range(input_dim) if active_dims is None else map(int, active_dims))
        if len(self.active_dims) != input_dim:
            raise ValueError(
                f"{type(self).__name__} has input_dim={input_dim}, so it needs that many "
                f"active_dims, but got {self.active_dims}."
            )

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define forward(X, Z, diag).")

    def _slice_input(self, X: Tensor) -> Tensor:
        """The active columns, as a matrix. A vector is one column."""
        X = as_floats(X)
        matrix = X.unsqueeze(-1) if X.dim() == 1 else X
        width = matrix.shape[-1] if matrix.dim() == 2 else 0
        if X.dim() == 1 and self.input_dim == 1:
            return matrix
        if not all(-width <= dim < width for dim in self.active_dims):
            raise ValueError(
                f"{type(self).__name__} reads columns {self.active_dims} of a matrix with one "
                f"point in each row, but got shape {tuple(X.shape)}."
            )
        return matrix if self.active_dims == list(range(width)) else matrix[:, self.active_dims]

    def _pair(self, X: Tensor, Z: Tensor | None) -> tuple[Tensor, Tensor]:
        X = self._slice_input(X)
        return X, X if Z is None else self._slice_input(Z).to(X.dtype)

    def _per_feature(self, name: str) -> Tensor:
        value = getattr(self, name)
        if value.shape not in ((), (1,), (self.input_dim,)):
            raise ValueError(
                f"The {name} of {type(self).__name__} must be one number, or one for each of its "
                f"{self.input_dim} features, but has shape {tuple(value.shape)}."
            )
        return value


class _Scaled(Kernel):
    def __init__(self, input_dim: int, variance: Start = None, active_dims: Dims = None) -> None:
        super().__init__(input_dim, active_dims)
        self.variance = positive(variance)

    def _diag(self, X: Tensor) -> Tensor:
        return self.variance * as_floats(X).new_ones(len(X))


class Constant(_Scaled):
    """``variance`` for every pair of points: an unknown offset."""

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        variances = self._diag(X)
        return variances if diag else variances[:, None].expand(-1, len(X if Z is None else Z))


class WhiteNoise(_Scaled):
    """Independent noise of the given ``variance``, which a second input ``Z`` does not share."""

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        variances = self._diag(X)
        if diag:
            return variances
        if Z is None:
            return variances * eye_like(variances, len(X))
        return variances.new_zeros(len(X), len(Z))


class Brownian(_Scaled):
    """``variance * min(|x|, |z|)`` for numbers of one sign, and else 0: a walk from the origin."""

    def __init__(self, input_dim: int, variance: Start = None, active_dims: Dims = None) -> None:
        if input_dim != 1:
            raise ValueError(f"Brownian needs input_dim=1, but got {input_dim}.")
        super().__init__(input_dim, variance, active_dims)

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        X, Z = self._pair(X, Z)
        if diag:
            return self.variance * X[:, 0].abs()
        return self.variance * torch.minimum(X.abs(), Z.abs().T) * ((X > 0) == (Z.T > 0))


class Isotropy(_Scaled):
    """The base of kernels of ``r``, the distance between points in units of ``lengthscale``.

    ``lengthscale`` is one number, or one for each feature.
    """

    def __init__(
        self,
        input_dim: int,
        variance: Start = None,
        lengthscale: Start = None,
        active_dims: Dims = None,
    ) -> None:
        super().__init__(input_dim, variance, active_dims)
        self.lengthscale = positive(lengthscale)

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        return self._diag(X) if diag else self.variance * self._correlation(X, Z)

    def _correlation(self, X: Tensor, Z: Tensor | None) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define forward(X, Z, diag).")

    def _square_scaled_dist(self, X: Tensor, Z: Tensor | None = None) -> Tensor:
        rows, columns = self._pair(X, Z)
        weights = self._per_feature("lengthscale").pow(-2)
        if self.input_dim <= _FEW_FEATURES:
            parts = [(x[:, None] - z).square() for x, z in zip(rows.T, columns.T, strict=True)]
            if weights.numel() == 1:  # The sum then depends on data alone, and is compiled away.
                return sum(parts[1:], parts[0]) * weights
            parts = [part * weight for part, weight in zip(parts, weights, strict=True)]
            return sum(parts[1:], parts[0])
        centre, scales = rows.detach().mean(0), weights.sqrt()
        rows, columns = (rows - centre) * scales, (columns - centre) * scales
        lengths = rows.square().sum(1, keepdim=True) + columns.square().sum(1)
        squares = (lengths - 2 * rows @ columns.T).clamp(min=0)
        return squares * (1 - eye_like(rows, len(rows))) if Z is None else squares

    def _scaled_dist(self, X: Tensor, Z: Tensor | None = None) -> Tensor:
        squares = self._square_scaled_dist(X, Z)
        return squares.clamp(min=torch.finfo(squares.dtype).eps ** 2).sqrt()  # Finite slope at 0.


class RBF(Isotropy):
    """``variance * exp(-r**2 / 2)``: very smooth functions."""

    def _correlation(self, X: Tensor, Z: Tensor | None) -> Tensor:
        return (self._square_scaled_dist(X, Z) * -0.5).exp()


class Exponential(Isotropy):
    """``variance * exp(-r)``: continuous functions with no derivative."""

    def _correlation(self, X: Tensor, Z: Tensor | None) -> Tensor:
        return (-self._scaled_dist(X, Z)).exp()


class Matern32(Isotropy):
    """``variance * (1 + s) * exp(-s)`` with ``s = sqrt(3) * r``: one derivative."""

    def _correlation(self, X: Tensor, Z: Tensor | None) -> Tensor:
        s = math.sqrt(3) * self._scaled_dist(X, Z)
        return (1 + s) * (-s).exp()


class Matern52(Isotropy):
    """``variance * (1 + s + s**2 / 3) * exp(-s)`` with ``s = sqrt(5) * r``: two derivatives."""

    def _correlation(self, X: Tensor, Z: Tensor | None) -> Tensor:
        s = math.sqrt(5) * self._scaled_dist(X, Z)
        return (1 + s + s.square() / 3) * (-s).exp()


class Cosine(Isotropy):
    """``variance * cos(r)``: a pure wave. It is a valid covariance for one feature only."""

    def _correlation(self, X: Tensor, Z: Tensor | None) -> Tensor:
        return self._scaled_dist(X, Z).cos()


class RationalQuadratic(Isotropy):
    """``variance * (1 + r**2 / (2 * a)) ** -a`` for ``a = scale_mixture``: a mixture of RBFs."""

    def __init__(
        self,
        input_dim: int,
        variance: Start = None,
        lengthscale: Start = None,
        scale_mixture: Start = None,
        active_dims: Dims = None,
    ) -> None:
        super().__init__(input_dim, variance, lengthscale, active_dims)
        self.scale_mixture = positive(scale_mixture)

    def _correlation(self, X: Tensor, Z: Tensor | None) -> Tensor:
        mixture = self.scale_mixture
        return (-mixture * (self._square_scaled_dist(X, Z) / (2 * mixture)).log1p()).exp()


class Periodic(_Scaled):
    """``variance * exp(-2 * (sin(pi * (x - z) / period) / lengthscale) ** 2)``: a repeating shape.

    The exponent is summed over the features.
    """

    def __init__(
        self,
        input_dim: int,
        variance: Start = None,
        lengthscale: Start = None,
        period: Start = None,
        active_dims: Dims = None,
    ) -> None:
        super().__init__(input_dim, variance, active_dims)
        self.lengthscale, self.period = positive(lengthscale), positive(period)

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        if diag:
            return self._diag(X)
        X, Z = self._pair(X, Z)
        angles = (X[:, None] - Z) * (math.pi / self._per_feature("period"))
        chords = angles.sin() / self._per_feature("lengthscale")
        return self.variance * (-2 * chords.square().sum(-1)).exp()


class DotProduct(_Scaled):
    """The base of kernels of the dot product of two points."""

    def _dot_product(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        X, Z = self._pair(X, Z)
        return X.square().sum(-1) if diag else X @ Z.T


class Linear(DotProduct):
    """``variance * (x @ z)``: linear regression without an intercept."""

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        return self.variance * self._dot_product(X, Z, diag)


class Polynomial(DotProduct):
    """``variance * (bias + x @ z) ** degree``."""

    def __init__(
        self,
        input_dim: int,
        variance: Start = None,
        bias: Start = None,
        degree: int = 1,
        active_dims: Dims = None,
    ) -> None:
        if not isinstance(degree, int) or degree < 1:
            raise ValueError(f"The degree must be a positive integer, but got {degree!r}.")
        super().__init__(input_dim, variance, active_dims)
        self.bias, self.degree = positive(bias), degree

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        return self.variance * (self.bias + self._dot_product(X, Z, diag)) ** self.degree


class Coregionalize(Kernel):
    """``x @ (components @ components.T + diag(diagonal)) @ z``, for outputs coded one-hot.

    ``components`` has a row for each feature, and by default ``rank`` random columns. The default
    starting values make the matrix the identity on average.
    """

    def __init__(
        self,
        input_dim: int,
        rank: int | None = None,
        components: Tensor | None = None,
        diagonal: Tensor | None = None,
        active_dims: Dims = None,
    ) -> None:
        super().__init__(input_dim, active_dims)
        if components is None:
            rank = input_dim if rank is None else rank
            components = torch.randn(input_dim, rank) / math.sqrt(2 * rank)
        components = as_floats(components)
        diagonal = (
            components.new_full([input_dim], 0.5) if diagonal is None else as_floats(diagonal)
        )
        if components.shape[:-1] != (input_dim,) or diagonal.shape != (input_dim,):
            raise ValueError(
                f"Coregionalize needs components of shape ({input_dim}, rank) and a diagonal of "
                f"shape ({input_dim},), but got {tuple(components.shape)} and "
                f"{tuple(diagonal.shape)}."
            )
        self.components = nn.Parameter(components.detach().clone())
        self.diagonal = positive(diagonal)

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        X, Z = self._pair(X, Z)
        components = self.components
        mixed = X @ (components @ components.T + self.diagonal.diag()).to(X.dtype)
        return (mixed * X).sum(-1) if diag else mixed @ Z.T


class Combination(Kernel):
    """The base of kernels made of two others, of which the second may be a number."""

    def __init__(self, kern0: Kernel, kern1: Kernel | float) -> None:
        if not (isinstance(kern0, Kernel) and isinstance(kern1, Kernel | int | float)):
            raise TypeError(
                f"{type(self).__name__} needs a Kernel, and then a Kernel or a number, but got "
                f"{type(kern0).__name__} and {type(kern1).__name__}."
            )
        dims = sorted({*kern0.active_dims, *getattr(kern1, "active_dims", ())})
        super().__init__(len(dims), dims)
        self.kern0, self.kern1 = kern0, kern1

    def _second(self, *arguments: Any) -> Tensor | float:
        return self.kern1(*arguments) if isinstance(self.kern1, Kernel) else self.kern1


class Sum(Combination):
    """The sum of two kernels: the sum of two independent functions."""

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        return self.kern0(X, Z, diag) + self._second(X, Z, diag)


class Product(Combination):
    """The product of two kernels: points are alike if both kernels say so."""

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        return self.kern0(X, Z, diag) * self._second(X, Z, diag)


class Transforming(Kernel):
    """The base of kernels made from one other."""

    def __init__(self, kern: Kernel) -> None:
        super().__init__(kern.input_dim, kern.active_dims)
        self.kern = kern


class Exponent(Transforming):
    """``exp(kern(x, z))``."""

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        return self.kern(X, Z, diag).exp()


class VerticalScaling(Transforming):
    """``f(x) * kern(x, z) * f(z)``, where ``f = vscaling_fn`` gives a number for each row."""

    def __init__(self, kern: Kernel, vscaling_fn: Callable[[Tensor], Tensor]) -> None:
        super().__init__(kern)
        self.vscaling_fn = vscaling_fn

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        left = self.vscaling_fn(X).reshape(len(X))
        right = left if diag or Z is None else self.vscaling_fn(Z).reshape(len(Z))
        return (left if diag else left[:, None]) * self.kern(X, Z, diag) * right


class Warping(Transforming):
    """``q(kern(f(x), f(z)))``, where ``f = iwarping_fn`` may be a neural network.

    ``q`` is the polynomial whose coefficients, from the constant up, are ``owarping_coef``.
    """

    def __init__(
        self,
        kern: Kernel,
        iwarping_fn: Callable[[Tensor], Tensor] | None = None,
        owarping_coef: Sequence[float] | None = None,
    ) -> None:
        if owarping_coef is not None and (
            len(owarping_coef) < 2 or any(each < 0 for each in owarping_coef)
        ):
            raise ValueError(
                f"owarping_coef needs two or more numbers, none negative, but got {owarping_coef}."
            )
        super().__init__(kern)
        self.iwarping_fn, self.owarping_coef = iwarping_fn, owarping_coef

    def forward(self, X: Tensor, Z: Tensor | None = None, diag: bool = False) -> Tensor:
        if (warp := self.iwarping_fn) is not None:
            X, Z = warp(X), None if Z is None else warp(Z)
        inner = self.kern(X, Z, diag)
        if self.owarping_coef is None:
            return inner
        total = torch.zeros_like(inner)
        for coefficient in reversed(self.owarping_coef):
            total = total * inner + coefficient
        return total


install_shadowed(globals())
