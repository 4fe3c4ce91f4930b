"""Each part of the package imports only the parts listed before it, at every depth."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "ppl"
# From each folder that has subfolders to its layers. Names on one line may import each other,
# and "*" stands for the folder's files that no line names.
LAYERS = {
    "ppl": [
        "aliases",
        "absent standin",
        "ambient",
        "settings",
        "util",
        "common",
        "ops",
        "compiler",
        "distributions",
        "params",
        "poutine",
        "primitives",
        "series",
        "nn",
        "optim",
        "infer",
        "workflow",
        "contrib __main__",
    ],
    "ppl.compiler": [
        "errors torch_internals",
        "ir",
        "llvm",
        "state",
        "record",
        "rules",
        "lower fx",
        "cpu",
        "run",
    ],
    "ppl.infer": [
        "ranks util",
        "tracing",
        "estimators",
        "enumeration",
        "*",
        "objectives",
        "density",
        "posterior",
        "predictive",
        "autoguide",
        "reparam",
        "svi",
        "particles",
        "mcmc",
    ],
    "ppl.contrib": ["* autoname examples forecast gp"],
    "ppl.infer.svi": ["*", "distributed", "svi"],
    "ppl.infer.mcmc": ["native", "*"],
}
MOST_FILES = 24
FILE_PER_NAME = {"ppl.distributions", "ppl.poutine"}  # Pyro gives each handler a module.


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


FILES = {module_name(path): path for path in sorted(PACKAGE.rglob("*.py"))}
FOLDERS = [name.removesuffix(".__init__") for name in FILES if name.endswith(".__init__")]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES or name in FOLDERS else node.module


def layer(folder, module):
    """The rank of a module among the folder's layers. The folder's own exports come last."""
    part = f"{module}.__init__".removeprefix(f"{folder}.").partition(".")[0]
    if part == "__init__":
        return len(LAYERS[folder])
    ranks = {name: rank for rank, line in enumerate(LAYERS[folder]) for name in line.split()}
    return ranks[part] if part in ranks or f"{folder}.{part}" in FOLDERS else ranks["*"]


@pytest.mark.parametrize("folder", LAYERS)
def test_no_module_imports_a_later_layer(folder):
    upward = {
        (module, imported)
        for module, path in FILES.items()
        if module.startswith(f"{folder}.")
        for imported in imported_modules(path)
        if f"{imported}.".startswith(f"{folder}.")
        and not (module.startswith("ppl.contrib.") and imported == "ppl")  # As users do.
        and layer(folder, imported) > layer(folder, module)
    }
    assert not upward


def test_every_folder_with_subfolders_orders_them():
    assert {folder.rpartition(".")[0] for folder in FOLDERS} - {""} == set(LAYERS)


def test_folders_stay_small():
    parents = [name.rpartition(".")[0] for name in FILES]
    assert {folder for folder in FOLDERS if parents.count(folder) > MOST_FILES} <= FILE_PER_NAME
