"""Each layer of the package imports only the layers listed before it."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "ppl"
LAYERS = [
    "absent",
    "ambient",
    "settings",
    "util",
    "ops",
    "compiler",
    "distributions",
    "params",
    "poutine",
    "primitives",
    "nn",
    "optim",
    "infer",
    "workflow",
]
MODULES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for package, _, rest in (name.partition(".") for name in names):
            if package == "ppl":
                yield rest.partition(".")[0]


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_module_imports_no_later_layer(path):
    layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    assert set(imported_layers(path)) <= set(LAYERS[: LAYERS.index(layer) + 1])
