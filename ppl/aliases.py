"""Module paths that have no file of their own, and forward to the modules that hold their names."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any


def _beneath(package: str, modules: str) -> dict[str, str]:
    """Paths of Pyro's whose public names are all among those of their package."""
    return {f"{package}.{module}": package for module in modules.split()}


#: From a path to the modules that serve it, separated by spaces and searched in order. A real file
#: wins over its entry.
ALIASES = {
    # Paths that Pyro documents.
    **_beneath(
        "ppl.distributions",
        "affine_beta asymmetriclaplace avf_mvn coalescent conjugate diag_normal_mixture "
        "diag_normal_mixture_shared_cov extended folded gaussian_scale_mixture "
        "grouped_normal_normal improper_uniform inverse_gamma lkj log_normal_negative_binomial "
        "logistic mixture multivariate_studentt nanmasked omt_mvn one_one_matching "
        "one_two_matching ordered_logistic polya_gamma projected_normal rejector "
        "relaxed_straight_through sine_bivariate_von_mises sine_skewed softlaplace spanning_tree "
        "stable torch unit von_mises_3d zero_inflated",
    ),
    **_beneath(
        "ppl.distributions.transforms",
        "affine_autoregressive affine_coupling basic batchnorm block_autoregressive cholesky "
        "discrete_cosine generalized_channel_permute haar householder lower_cholesky_affine "
        "matrix_exponential neural_autoregressive normalize ordered permute planar polynomial "
        "power radial simplex_to_ordered softplus spline spline_autoregressive spline_coupling "
        "sylvester unit_cholesky",
    ),
    **_beneath("ppl.infer.autoguide", "gaussian structured"),
    **_beneath(
        "ppl.infer.reparam",
        "conjugate discrete_cosine haar hmm projected_normal softmax stable structured studentt",
    ),
    **_beneath("ppl.optim", "dct_adam pytorch_optimizers"),
    **_beneath("ppl.poutine", "collapse_messenger"),
    **_beneath(
        "ppl.contrib.gp.kernels",
        "brownian coregionalize dot_product isotropic kernel periodic static",
    ),
    **_beneath("ppl.contrib.gp.likelihoods", "binary gaussian likelihood multi_class poisson"),
    **_beneath("ppl.contrib.gp.models", "gplvm gpr model sgpr vgp vsgp"),
    **_beneath("ppl.contrib.easyguide", "easyguide"),
    "ppl.contrib.autoguide": "ppl.infer.autoguide",
    "ppl.distributions.testing": "ppl.distributions.fakes",
    "ppl.distributions.testing.fakes": "ppl.distributions.fakes",
    "ppl.infer.autoguide.initialization": "ppl.infer.density.initialization",
    "ppl.infer.csis": "ppl.infer.particles.csis",
    "ppl.infer.energy_distance": "ppl.infer.objectives.energy_distance",
    "ppl.infer.inspect": "ppl.workflow.dependencies ppl.workflow.render",
    "ppl.infer.resampler": "ppl.infer.particles.resampler",
    "ppl.infer.rws": "ppl.infer.objectives.wake_sleep",
    "ppl.infer.svgd": "ppl.infer.particles.svgd",
    "ppl.infer.trace_mmd": "ppl.infer.objectives.mmd",
    "ppl.infer.trace_tail_adaptive_elbo": "ppl.infer.objectives.tail_adaptive",
    "ppl.infer.tracetmc_elbo": "ppl.infer.objectives.tensor_monte_carlo",
    # Paths that stand in pickles which a release wrote.
    "ppl.compiler.function": "ppl.compiler.run.function",
    "ppl.infer.autoguide.prototype": "ppl.infer.density.prototype",
    "ppl.infer.mcmc.space": "ppl.infer.density.space",
    "ppl.workflow.summary": "ppl.infer.posterior.summary",
}

#: Names that are looked for in a module of ours which comes too early to import them, with their
#: homes.
FORWARDED = {
    **{  # Pickles that a release wrote look for these here.
        f"ppl.distributions.mixtures.ZeroInflated{name}": "ppl.distributions.zeros"
        for name in ("Distribution", "NegativeBinomial", "Poisson")
    },
    "ppl.infer.predictive.WeighedPredictive": "ppl.infer.particles.weighed",
    "ppl.infer.predictive.WeighedPredictiveResults": "ppl.infer.particles.weighed",
    "ppl.util.check_model_guide_match": "ppl.infer.tracing.public_checks",
    "ppl.util.check_site_shape": "ppl.infer.tracing.public_checks",
}


class _AliasImporter(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ALIASES:
            return None
        return ModuleSpec(name, self, is_package=any(x.startswith(f"{name}.") for x in ALIASES))

    def exec_module(self, module: ModuleType) -> None:
        for source in reversed(ALIASES[module.__name__].split()):
            # A source that is still being imported cannot be waited for.
            names = vars(sys.modules.get(source) or importlib.import_module(source))
            own = (key for key in names if not key.startswith("__") or key == "__getattr__")
            vars(module).update({key: names[key] for key in own})


_IMPORTER = _AliasImporter()
sys.meta_path.append(_IMPORTER)


def install_shadowed(namespace: dict[str, Any]) -> None:
    """Makes the paths beneath a finished module that an import statement could not.

    Python looks beneath packages alone, and binds what it finds there to the package, where
    ``transforms.spline`` has to stay a function.
    """
    for path, source in ALIASES.items():
        parent, _, child = path.rpartition(".")
        is_shadowed = child in namespace or "__path__" not in namespace
        if parent == source == namespace["__name__"] and is_shadowed and path not in sys.modules:
            sys.modules[path] = module_from_spec(ModuleSpec(path, _IMPORTER))
            _IMPORTER.exec_module(sys.modules[path])
