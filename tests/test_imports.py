"""The core loads nothing that is slow to import, and nothing that only an extra installs."""

import subprocess
import sys

# The stages share one new process, which takes seconds to start.
SCRIPT = """
import sys

def check(stage, *unwanted):
    extras = "arviz", "graphviz", "matplotlib", "pandas", "scipy", "zuko"
    loaded = {"sympy", "torch._dynamo", *extras, *unwanted} & set(sys.modules)
    assert not loaded, f"{stage} loaded {loaded}"

import torch, ppl, ppl.distributions as dist
check("import ppl", "llvmlite", "ppl.workflow", "ppl.contrib")

ones = torch.ones(2)
for fn in (
    dist.TransformedDistribution(dist.Normal(ones, 1), dist.biject_to(dist.constraints.positive)),
    dist.Pareto(ones, 2),
    dist.InverseGamma(ones, 2),
    dist.MultivariateNormal(ones, ones.diag()),
):
    fn.log_prob(fn.expand_by([3])())
    check(type(fn).__name__)

adam = ppl.optim.StepLR(optimizer=torch.optim.Adam, step_size=1)
adam.update([torch.ones(1, requires_grad=True)], [torch.ones(1)])
adam.step()
adam.set_state(adam.get_state())
check("Adam under a schedule")

ppl.fit
check("ppl.fit")
"""


def test_core_loads_nothing_heavy():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
