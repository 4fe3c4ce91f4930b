"""``ppl.absent`` and ``docs/from-pyro.md`` account for every public name of the installed Pyro."""

import importlib
import pkgutil
import runpy
import warnings
from contextlib import suppress
from pathlib import Path

import pyro
import pytest

import ppl
from ppl.absent import ABSENT, ABSENT_HELPERS, ABSENT_MODULES


def imported(name):
    with warnings.catch_warnings(action="ignore"), suppress(ImportError):
        return importlib.import_module(name)


def modules_of(package):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}."):
        if found.name != "pyro.contrib" and (module := imported(found.name)):
            yield from modules_of(module)


def public_names(module):
    own = [
        name
        for name, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    ]
    return [name for name in getattr(module, "__all__", own) if not name.startswith("_")]


def lineage(module):
    parts = module.__name__.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


@pytest.fixture(scope="module")
def lacking():
    """Pyro's names that neither the same module of ppl nor a package above it has."""
    return [
        (module, name)
        for module in modules_of(pyro)
        for twins in [[imported("ppl" + each.removeprefix("pyro")) for each in lineage(module)]]
        for name in public_names(module)
        if not any(hasattr(twin, name) for twin in twins)
    ]


def test_tables_mention_each_lacking_name_or_its_module(lacking):
    known = {*" ".join([*ABSENT, *ABSENT_HELPERS]).split()}
    known |= {f"pyro.{path}" for path in " ".join(ABSENT_MODULES).split()}
    left = [(m.__name__, name) for m, name in lacking if not known & {name, *lineage(m)}]
    assert left == []


def test_tables_list_only_names_that_pyro_has_and_ppl_lacks(lacking):
    listed = set(" ".join([*ABSENT, *ABSENT_HELPERS]).split())
    assert listed - {name for _, name in lacking} == set()


def test_page_is_written_from_the_tables():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "tools" / "write_absent.py"))
    assert tool["page"]() == tool["PAGE"].read_text(encoding="utf-8"), "Run write_absent.py."


def test_each_module_of_pyro_imports_or_is_listed():
    listed = {f"pyro.{path}" for path in " ".join(ABSENT_MODULES).split()}
    for module in modules_of(pyro):
        twin = imported("ppl" + module.__name__.removeprefix("pyro"))
        if twin is None and not listed & set(lineage(module)):
            assert set(public_names(module)) <= set(" ".join([*ABSENT, *ABSENT_HELPERS]).split())


def test_a_path_gives_the_objects_of_its_package():
    from ppl.distributions.lkj import LKJ
    from ppl.distributions.torch import Bernoulli
    from ppl.distributions.transforms.permute import Permute, permute

    assert LKJ is ppl.distributions.LKJ and Bernoulli is ppl.distributions.Bernoulli
    assert ppl.distributions.torch.Normal is ppl.distributions.Normal
    assert ppl.distributions.transforms.permute is permute and isinstance(permute(3), Permute)


def test_asking_for_a_lacking_name_says_what_to_use():
    with pytest.raises(AttributeError, match="use `StudentT`"):
        ppl.distributions.Stable(1.5, 0.0)
    with pytest.raises(ImportError, match="use `StudentT`"):
        from ppl.distributions.stable import Stable  # noqa: F401
    with pytest.raises(ImportError, match="use `AutoSparseNormal`"):
        from ppl.infer.autoguide import AutoGaussian  # noqa: F401
    with pytest.raises(ImportError, match="cannot import name 'Nromal'"):
        from ppl.distributions import Nromal  # noqa: F401
    assert not hasattr(ppl, "iarange") and not hasattr(ppl.infer, "StreamingMCMC")


def test_asking_for_a_lacking_module_says_what_to_use():
    with pytest.raises(ModuleNotFoundError, match=r"pyro\.ops\.newton; use `ppl.optim.LBFGS`"):
        import ppl.ops.newton  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match="use `GaussianHMM`"):
        from ppl.ops import ssm_gp  # noqa: F401
