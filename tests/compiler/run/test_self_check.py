"""An installation on which the compiler fails runs eagerly, and says so once."""

import subprocess
import sys

import pytest
import torch

from ppl.compiler import CompileError, jit, torch_internals
from ppl.compiler.record import escapes
from ppl.compiler.rules import table
from ppl.compiler.run import self_check
from ppl.compiler.state import references, watch

# Hides each private name from ppl's look-up, since torch itself could not do without some of them.
WITHOUT_PRIVATE_NAMES = """
import pkgutil, warnings
import torch

def resolve_name(name):
    raise AttributeError(name)

pkgutil.resolve_name = resolve_name
import ppl, ppl.distributions as dist
from ppl.infer import MCMC, NUTS, SVI, JitTrace_ELBO, Predictive, autoguide

def model(y=None):
    ppl.sample("y", dist.Normal(ppl.sample("level", dist.Normal(0.0, 1.0)), 1.0), obs=y)

y, guide = torch.tensor(4.0), autoguide.AutoDelta(model)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    svi = SVI(model, guide, ppl.optim.Adam(lr=0.05), JitTrace_ELBO())
    svi.step(y)
    result = svi.run(220, y, progress_bar=False)
    mcmc = MCMC(NUTS(model), 100, 50, disable_progbar=True)
    mcmc.run(y)
    Predictive(model, guide=guide, num_samples=3)()
(warning,) = [str(w.message) for w in caught if "compiler" in str(w.message)]
assert "it needs torch._ops.OpOverload" in warning and "runs eagerly" in warning, warning
assert not result.compiled and "does not work with torch" in result.reason, result.reason
assert abs(guide.median()["level"] - 2) < 0.01
assert abs(mcmc.get_samples()["level"].mean() - 2) < 0.5
"""


def test_this_installation_passes():
    assert torch_internals.MISSING == []
    assert self_check._fault.__wrapped__() is None
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert self_check._fault.__wrapped__() is None


def test_every_rule_names_an_operator_that_exists():
    assert not [name for name in table._RULES if "AbsentOperator" in name]
    assert isinstance(table.aten.no_such_operator.default, torch_internals.AbsentOperator)


def test_fits_run_without_any_private_name():
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], check=True)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "finding"),
    [
        (table, "_RULES", {"aten.pow": lambda x, exponent: x}, "of values failed"),
        (escapes, "_RUNS_USER_CODE", (), "of guards failed"),
        (watch, "watch_layouts", lambda _: lambda *_: True, "of changed tensors failed"),
        (references.References, "differ", lambda *_: 0, "of changed Python state failed"),
        (torch_internals, "_TensorGuards", lambda: None, "raised TypeError"),
    ],
)
def test_silent_fault_is_found(owner, name, broken, finding, monkeypatch):
    monkeypatch.setattr(owner, name, broken)
    monkeypatch.setattr(self_check, "_fault", self_check._fault.__wrapped__)
    monkeypatch.setattr(self_check, "_warned", set())
    table.find_rule.cache_clear()
    try:
        fast = jit(torch.sum)
        with pytest.warns(RuntimeWarning, match=finding):
            assert fast(torch.ones(3)) == 3
        assert fast(torch.ones(3)) == 3 and finding in fast.report.reason
        with pytest.raises(CompileError, match=finding):
            jit(torch.sum, strict=True)(torch.ones(3))
    finally:
        table.find_rule.cache_clear()
