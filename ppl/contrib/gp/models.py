"""Gaussian process models. Each has a ``model`` and a ``guide``, and predicts when called.

The inputs ``X`` have one point in each row. The outputs ``y`` have the points along their last dim,
and any dims before it hold separate functions that share the kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.aliases import install_shadowed
from ppl.contrib.gp.kernels import Kernel
from ppl.contrib.gp.likelihoods import Gaussian, Likelihood
from ppl.contrib.gp.parameterized import Parameterized, as_data, as_floats, positive
from ppl.contrib.gp.util import add_diagonal, conditional, factorize, gram, solve, solve_rows
from ppl.distributions import constraints
from ppl.distributions.util import eye_like
from ppl.nn import PyroParam, PyroSample, pyro_method
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message, am_i_wrapped

__all__ = [
    "GPLVM",
    "GPModel",
    "GPRegression",
    "SparseGPRegression",
    "VariationalGP",
    "VariationalSparseGP",
]

Moments = tuple[Tensor, Tensor]
MeanFunction = Callable[[Tensor], Tensor | float] | None


def _zero_mean(X: Tensor) -> float:
    return 0.0


class GPModel(Parameterized):
    """The base of the models.

    :param y: the data, or None to make ``model`` return the mean and variance at ``X``.
    :param mean_function: the prior mean at each row of its argument; by default, zero.
    :param jitter: added to the diagonal of a kernel matrix, so that it can be factorised.
    """

    X: Tensor
    y: Tensor | None

    def __init__(
        self,
        X: Tensor,
        y: Tensor | None,
        kernel: Kernel,
        mean_function: MeanFunction = None,
        jitter: float = 1e-6,
    ) -> None:
        super().__init__()
        self.set_data(X, y)
        self.kernel, self.jitter = kernel, jitter
        self.mean_function = _zero_mean if mean_function is None else mean_function

    def model(self) -> Any:
        """The model, for SVI or MCMC."""
        raise NotImplementedError(f"{type(self).__name__} must define model().")

    @pyro_method
    def guide(self) -> None:
        """The guide, for SVI."""
        self._start("guide")

    def set_data(self, X: Tensor, y: Tensor | None = None) -> None:
        """Replaces the data, as by a minibatch."""
        X, y = as_floats(X), None if y is None else as_data(y)
        if not X.dim() or (y is not None and y.shape[-1:] != X.shape[:1]):
            raise ValueError(
                "The points lie along the first dim of X and the last dim of y, but their shapes "
                f"are {tuple(X.shape)} and {None if y is None else tuple(y.shape)}. If y has a "
                "column for each output, pass y.T."
            )
        self.X, self.y = X, y

    def _start(self, mode: str) -> None:
        self.set_mode(mode)
        self._load_pyro_samples()

    def _like_inputs(self, name: str, points: Tensor) -> Tensor:
        X, points = self.X, as_floats(points)
        if points.dim() != X.dim() or points.shape[1:] != X.shape[1:]:
            raise ValueError(
                f"{name} must have the shape of X, {tuple(X.shape)}, but for the number of rows. "
                f"Its shape is {tuple(points.shape)}."
            )
        return points.to(X.dtype)

    def _mean(self, X: Tensor) -> Tensor:
        mean = self.mean_function(X)
        if isinstance(mean, Tensor) and mean.shape[-2:] == (len(X), 1) and len(X) > 1:
            raise ValueError(
                f"mean_function must put the points along the last dim, but gave shape "
                f"{tuple(mean.shape)}. Apply .squeeze(-1) to its result."
            )
        return X.new_zeros(len(X)) + mean

    def _observe(self, fn: Any) -> Any:
        if self.y is None:
            return fn.mean, fn.variance
        fn = fn.expand(self.y.shape[:-1]).to_event()
        return ppl.sample(self._pyro_get_fullname("y"), fn, obs=self.y)

    def _residual(self) -> Tensor:
        if self.y is None:
            raise ValueError("Prediction needs data, but y is None. Call set_data(X, y).")
        return (self.y - self._mean(self.X)).to(self.X.dtype)


def _add_noise(spread: Tensor, noise: Tensor | float, full_cov: bool) -> Tensor:
    return add_diagonal(spread, noise) if full_cov else spread + noise


class GPRegression(GPModel):
    """Exact regression with normal errors of variance ``noise``, at a cost cubic in the points.

    >>> gp = ppl.contrib.gp
    >>> X = torch.linspace(0, 5, 20)
    >>> model = gp.models.GPRegression(X, X.sin(), gp.kernels.RBF(1), noise=0.001)
    >>> mean, variance = model(torch.tensor([1.57]))
    >>> round(mean.item(), 1)
    1.0
    """

    def __init__(
        self,
        X: Tensor,
        y: Tensor | None,
        kernel: Kernel,
        noise: Tensor | float | None = None,
        mean_function: MeanFunction = None,
        jitter: float = 1e-6,
    ) -> None:
        super().__init__(X, y, kernel, mean_function, jitter)
        self.noise = positive(self.X.new_ones(()) if noise is None else noise)

    def _tril(self) -> Tensor:
        return factorize(self.kernel(self.X), self.noise + self.jitter)

    @pyro_method
    def model(self) -> Any:
        self._start("model")
        return self._observe(dist.MultivariateNormal(self._mean(self.X), scale_tril=self._tril()))

    def forward(self, Xnew: Tensor, full_cov: bool = False, noiseless: bool = True) -> Moments:
        """The posterior mean and variance at ``Xnew``, or with ``full_cov`` the covariance.

        They are those of the function, or with ``noiseless=False`` those of new data.
        """
        self._start("guide")
        Xnew = self._like_inputs("Xnew", Xnew)
        loc, spread = conditional(
            Xnew, self.X, self.kernel, self._residual(), Lff=self._tril(), full_cov=full_cov
        )
        return loc + self._mean(Xnew), _add_noise(spread, 0 if noiseless else self.noise, full_cov)

    @pyro_method
    def iter_sample(self, noiseless: bool = True) -> Callable[[Tensor], Tensor]:
        """Returns one random function from the posterior, which is drawn as it is called.

        Each call takes new rows, and gives values that agree with those of earlier calls.
        """
        with poutine.trace() as tracer:
            self._start("guide")
        kernel = poutine.replay(pyro_method(_call_kernel), trace=tracer.trace)
        noise = 0.0 if noiseless else self.noise.detach()
        points, tril = self.X.detach(), self._tril().detach()
        white = solve_rows(tril, self._residual()).detach()

        def draw(Xnew: Tensor) -> Tensor:
            nonlocal points, tril, white
            Xnew = self._like_inputs("Xnew", Xnew)
            weights = solve(tril, kernel(self, points, Xnew))
            corner = factorize(kernel(self, Xnew) - gram(weights, True), noise + self.jitter)
            fresh = torch.randn(*white.shape[:-1], len(Xnew)).to(white)
            value = white @ weights + fresh @ corner.T + self._mean(Xnew)
            above = nn.functional.pad(tril, (0, len(Xnew)))
            tril = torch.cat([above, torch.cat([weights.T, corner], 1).detach()])
            points, white = torch.cat([points, Xnew.detach()]), torch.cat([white, fresh], -1)
            return value

        return draw


def _call_kernel(model: GPModel, *points: Tensor) -> Tensor:
    model.set_mode("guide")
    return model.kernel(*points)


class SparseGPRegression(GPModel):
    """Regression through a few inducing points ``Xu``, at a cost linear in the data.

    ``approx`` says what becomes of the variance that those points cannot explain. ``"VFE"``, the
    default, makes it a penalty, which gives Titsias's lower bound on the evidence. ``"FITC"`` adds
    it to the noise, and ``"DTC"`` ignores it.
    """

    def __init__(
        self,
        X: Tensor,
        y: Tensor | None,
        kernel: Kernel,
        Xu: Tensor,
        noise: Tensor | float | None = None,
        mean_function: MeanFunction = None,
        approx: str | None = None,
        jitter: float = 1e-6,
    ) -> None:
        if approx not in (None, "DTC", "FITC", "VFE"):
            raise ValueError(f"approx is 'VFE', 'FITC' or 'DTC', but got {approx!r}.")
        super().__init__(X, y, kernel, mean_function, jitter)
        self.Xu = nn.Parameter(self._like_inputs("Xu", Xu).detach().clone())
        self.noise = positive(self.X.new_ones(()) if noise is None else noise)
        self.approx = approx or "VFE"

    def _project(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The factor at ``Xu``, each point's weights, its unexplained variance, and its noise."""
        X, Xu = self.X, self.Xu
        tril = factorize(self.kernel(Xu), self.jitter)
        weights = solve(tril, self.kernel(Xu, X))
        rest = (self.kernel(X, diag=True) - gram(weights, False)).clamp(min=0)
        noise = self.noise.to(rest.dtype).expand(len(X))
        return tril, weights, rest, noise + rest if self.approx == "FITC" else noise

    @pyro_method
    def model(self) -> Any:
        self._start("model")
        _, weights, rest, noise = self._project()
        if self.approx == "VFE" and self.y is not None:
            penalty = (rest / noise).sum() * (self.y.shape[:-1].numel() / 2)
            ppl.factor(self._pyro_get_fullname("trace_term"), -penalty)
        return self._observe(dist.LowRankMultivariateNormal(self._mean(self.X), weights.T, noise))

    def forward(self, Xnew: Tensor, full_cov: bool = False, noiseless: bool = True) -> Moments:
        """Predicts as :meth:`GPRegression.forward` does."""
        self._start("guide")
        Xnew = self._like_inputs("Xnew", Xnew)
        tril, weights, _, noise = self._project()
        # The whitened values at Xu are the coefficients of a linear regression on the weights.
        precision = factorize((weights / noise) @ weights.T, 1.0)
        scale = solve(precision, eye_like(precision, len(precision))).T
        loc = (self._residual() / noise) @ weights.T @ scale @ scale.T
        loc, spread = conditional(Xnew, self.Xu, self.kernel, loc, scale, tril, full_cov, True)
        return loc + self._mean(Xnew), _add_noise(spread, 0 if noiseless else self.noise, full_cov)


class _Origin(Messenger):
    """Finds out whether a site was replayed from a model's own guide, which marks its draws."""

    MARK = "gp_own_guide"

    def _pyro_post_sample(self, msg: Message) -> None:
        self.is_own = self.MARK in msg["infer"]


class _Variational(GPModel):
    """A model with a normal guide for the function's values at some points.

    Under that guide those values are integrated out of the likelihood, as in Hensman and others
    (2015). Under MCMC or any other guide, the likelihood is given the values that were drawn.
    """

    _site: str

    def _add_guide(
        self, likelihood: Likelihood, size: int, latent_shape: Sequence[int] | None, whiten: bool
    ) -> None:
        if latent_shape is None:
            latent_shape = () if self.y is None else self.y.shape[:-1]
        self.likelihood, self.whiten = likelihood, whiten
        self.latent_shape = torch.Size(latent_shape)
        loc = self.X.new_zeros(*self.latent_shape, size)
        identity = eye_like(loc, size).expand(*loc.shape, size)
        setattr(self, f"{self._site}_loc", nn.Parameter(loc))
        setattr(self, f"{self._site}_scale_tril", PyroParam(identity, constraints.lower_cholesky))

    def _posterior(self) -> tuple[Tensor, Tensor]:
        return getattr(self, f"{self._site}_loc"), getattr(self, f"{self._site}_scale_tril")

    @pyro_method
    def guide(self) -> None:
        self._start("guide")
        loc, scale = self._posterior()
        fn, mark = dist.MultivariateNormal(loc, scale_tril=scale), {_Origin.MARK: True}
        ppl.sample(self._pyro_get_fullname(self._site), fn.to_event(), infer=mark)

    def _sample_values(self, tril: Tensor) -> tuple[Tensor, Tensor | None]:
        """Draws from the prior, and returns the location and scale that the likelihood sees."""
        zeros = tril.new_zeros(*self.latent_shape, len(tril))
        scale = eye_like(tril, len(tril)) if self.whiten else tril
        fn, is_inference = dist.MultivariateNormal(zeros, scale_tril=scale), am_i_wrapped()
        with _Origin() as origin:
            value = ppl.sample(self._pyro_get_fullname(self._site), fn.to_event())
        if origin.is_own or not is_inference:
            return self._posterior()
        if value.shape != zeros.shape:
            raise ValueError(
                f"Site {self._pyro_get_fullname(self._site)!r} needs one value of shape "
                f"{tuple(zeros.shape)}, but got {tuple(value.shape)}. Leave vectorize_particles "
                "and parallel off."
            )
        return value, None

    def _predict(self, Xnew: Tensor, points: Tensor, full_cov: bool) -> Moments:
        Xnew = self._like_inputs("Xnew", Xnew)
        loc, scale = self._posterior()
        # This site lets a handler such as poutine.condition put a draw in the guide's place.
        given = ppl.sample(self._pyro_get_fullname(self._site), dist.Delta(loc).to_event())
        known = (loc, scale) if torch.equal(given, loc) else (given, None)
        options: Any = {"full_cov": full_cov, "whiten": self.whiten, "jitter": self.jitter}
        loc, spread = conditional(Xnew, points, self.kernel, *known, **options)
        return loc + self._mean(Xnew), spread


class VariationalGP(_Variational):
    """Any likelihood, with a normal guide ``f_loc``, ``f_scale_tril`` for the values at ``X``.

    :param latent_shape: the shape of the batch of functions; by default, ``y.shape[:-1]``.
    :param whiten: describes the values in coordinates where their prior is a standard normal,
        which usually fits faster.
    """

    _site = "f"

    def __init__(
        self,
        X: Tensor,
        y: Tensor | None,
        kernel: Kernel,
        likelihood: Likelihood,
        mean_function: MeanFunction = None,
        latent_shape: Sequence[int] | None = None,
        whiten: bool = False,
        jitter: float = 1e-6,
    ) -> None:
        super().__init__(X, y, kernel, mean_function, jitter)
        self._add_guide(likelihood, len(self.X), latent_shape, whiten)

    @pyro_method
    def model(self) -> Any:
        self._start("model")
        tril = factorize(self.kernel(self.X), self.jitter)
        loc, scale = self._sample_values(tril)
        if self.whiten:
            loc, scale = loc @ tril.T, None if scale is None else tril @ scale
        variance = torch.zeros_like(loc) if scale is None else scale.square().sum(-1)
        loc = loc + self._mean(self.X)
        return (loc, variance) if self.y is None else self.likelihood(loc, variance, self.y)

    def forward(self, Xnew: Tensor, full_cov: bool = False) -> Moments:
        """The function's mean and variance at ``Xnew``, or with ``full_cov`` its covariance."""
        self._start("guide")
        return self._predict(Xnew, self.X, full_cov)


class VariationalSparseGP(_Variational):
    """Like :class:`VariationalGP`, with a guide ``u_loc``, ``u_scale_tril`` at the points ``Xu``.

    :param num_data: the size of the whole data set, of which ``set_data`` may give minibatches.
    """

    _site = "u"

    def __init__(
        self,
        X: Tensor,
        y: Tensor | None,
        kernel: Kernel,
        Xu: Tensor,
        likelihood: Likelihood,
        mean_function: MeanFunction = None,
        latent_shape: Sequence[int] | None = None,
        num_data: int | None = None,
        whiten: bool = False,
        jitter: float = 1e-6,
    ) -> None:
        super().__init__(X, y, kernel, mean_function, jitter)
        self.Xu = nn.Parameter(self._like_inputs("Xu", Xu).detach().clone())
        self.num_data = len(self.X) if num_data is None else num_data
        self._add_guide(likelihood, len(Xu), latent_shape, whiten)

    @pyro_method
    def model(self) -> Any:
        self._start("model")
        X, Xu = self.X, self.Xu
        tril = factorize(self.kernel(Xu), self.jitter)
        values, scale = self._sample_values(tril)
        loc, variance = conditional(X, Xu, self.kernel, values, scale, tril, False, self.whiten)
        loc = loc + self._mean(X)
        if self.y is None:
            return loc, variance
        with poutine.scale(scale=self.num_data / len(X)):
            if scale is None and not isinstance(self.likelihood, Gaussian):
                # MCMC must see every random number, so the likelihood is left none to draw.
                standard = dist.Normal(torch.zeros_like(loc), 1.0).to_event()
                noise = ppl.sample(self._pyro_get_fullname("f_residual"), standard)
                loc, variance = loc + (variance + self.jitter).sqrt() * noise, torch.zeros_like(loc)
            return self.likelihood(loc, variance, self.y)

    def forward(self, Xnew: Tensor, full_cov: bool = False) -> Moments:
        """The function's mean and variance at ``Xnew``, or with ``full_cov`` its covariance."""
        self._start("guide")
        return self._predict(Xnew, self.Xu, full_cov)


class GPLVM(Parameterized):
    """Reduces the dimension of ``y`` by making the inputs of ``base_model`` latent.

    ``X`` has a standard normal prior. Its guide is normal with ``X_loc``, which starts at
    ``base_model.X``, and ``X_scale``.
    """

    def __init__(self, base_model: GPModel) -> None:
        super().__init__()
        start = base_model.X
        if start.dim() != 2:
            raise ValueError(f"GPLVM needs a matrix as X, but got shape {tuple(start.shape)}.")
        self.base_model = base_model
        self.X: Any = PyroSample(dist.Normal(torch.zeros_like(start), 1.0).to_event())
        self.autoguide("X", dist.Normal)
        self.X_loc = nn.Parameter(start.detach().clone())
        del base_model.X  # If it is a parameter, no tensor could take its place.
        base_model.X = start.detach()

    @contextmanager
    def _with_inputs(self, mode: str) -> Iterator[GPModel]:
        """Lends ``X`` to the base model. A step that left it there could not be compiled."""
        self.set_mode(mode)
        self._load_pyro_samples()
        base = self.base_model
        start, base.X = base.X, self.X
        try:
            yield base
        finally:
            base.X = start

    @pyro_method
    def model(self) -> Any:
        """The model, for SVI or MCMC."""
        with self._with_inputs("model") as base:
            return base.model()

    @pyro_method
    def guide(self) -> None:
        """The guide, for SVI."""
        with self._with_inputs("guide") as base:
            base.guide()

    def forward(self, *args: Any, **kwargs: Any) -> Moments:
        """Predicts as ``base_model`` does, from one draw of ``X``."""
        with self._with_inputs("guide") as base:
            return base(*args, **kwargs)


install_shadowed(globals())
