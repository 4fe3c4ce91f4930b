"""``docs/from-pyro.md`` accounts for every public name of the installed Pyro."""

import importlib
import pkgutil
import re
import warnings
from contextlib import suppress
from pathlib import Path

import pyro
import pytest

import ppl
from ppl.absent import ABSENT

PAGE = (Path(__file__).parents[2] / "docs" / "from-pyro.md").read_text()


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


def test_page_mentions_each_lacking_name_or_its_module(lacking):
    quoted = set(re.findall("`([^`]+)`", PAGE.partition("## Names that ppl lacks")[2]))
    left = [(m.__name__, name) for m, name in lacking if not quoted & {name, *lineage(m)}]
    assert left == []


def test_table_lists_only_names_that_pyro_has_and_ppl_lacks(lacking):
    assert set(" ".join(ABSENT).split()) - {name for _, name in lacking} == set()


def test_page_gives_the_advice_that_errors_give():
    for names, advice in ABSENT.items():
        assert f"| `{'`, `'.join(names.split())}` | {advice} |" in PAGE


def test_asking_for_a_lacking_name_says_what_to_use():
    with pytest.raises(AttributeError, match="use `StudentT`"):
        ppl.distributions.Stable(1.5, 0.0)
    with pytest.raises(ImportError, match="use `AutoNormal`"):
        from ppl.infer.autoguide import AutoNormalMessenger  # noqa: F401
    with pytest.raises(ImportError, match="cannot import name 'Nromal'"):
        from ppl.distributions import Nromal  # noqa: F401
    assert not hasattr(ppl, "iarange") and not hasattr(ppl.infer, "SVGD")
