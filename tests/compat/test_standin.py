"""Scripts and packages that import Pyro by name, each in a process of its own."""

import subprocess
import sys

import pytest
import torch

SCRIPT = """
import sys, torch, pyro, neighbour
import pyro.distributions.transforms.spline
import pyro.contrib.gp as gp
from pyro.infer.svgd import SVGD
from pyro.distributions.torch import Bernoulli
import ppl

assert pyro.__version__.startswith("1.9") and pyro.sample is ppl.sample
assert SVGD is ppl.infer.SVGD and gp is ppl.contrib.gp and gp.__name__ == "ppl.contrib.gp"
assert callable(pyro.distributions.transforms.spline) and Bernoulli is ppl.distributions.Bernoulli
try:
    import pyro.contrib.mue
except ImportError as error:
    print(error)
print(__name__, sys.argv[1:])
"""

GPYTORCH = """
import torch, pyro, gpytorch
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
x = torch.linspace(0, 1, 20)
y = (6 * x).sin() + 0.1 * torch.randn(20)

class Model(gpytorch.models.PyroGP):
    def __init__(self):
        normal = gpytorch.variational.CholeskyVariationalDistribution(8, mean_init_std=0.0)
        strategy = gpytorch.variational.VariationalStrategy(self, torch.linspace(0, 1, 8), normal)
        super().__init__(strategy, gpytorch.likelihoods.GaussianLikelihood(), 20, "gp")
        self.kernel = gpytorch.kernels.RBFKernel().initialize(lengthscale=0.2)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))

model = Model()
elbo = pyro.infer.Trace_ELBO(num_particles=16, vectorize_particles=True, retain_graph=True)
svi = pyro.infer.SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.05}), elbo)
for _ in range(150):
    svi.step(x, y)
print(type(svi).__module__, (model.eval()(x).mean - (6 * x).sin()).abs().max().item())
"""


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def test_a_script_runs_as_python_would_run_it(tmp_path):
    (tmp_path / "neighbour.py").write_text("import pyro.poutine")
    (tmp_path / "script.py").write_text(SCRIPT)
    done = python("-m", "ppl", tmp_path / "script.py", "-m", "--steps", 3)
    assert done.returncode == 0, done.stderr
    lacking, last = done.stdout.splitlines()
    assert "ppl lacks Pyro's module pyro.contrib.mue" in lacking
    assert last == "__main__ ['-m', '--steps', '3']"


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="GPyTorch needs torch.jit.script")
def test_gpytorch_fits_a_curve(tmp_path):
    (tmp_path / "script.py").write_text(GPYTORCH)
    done = python("-m", "ppl", tmp_path / "script.py")
    assert done.returncode == 0, done.stderr
    home, error = done.stdout.split()
    assert home.startswith("ppl.") and float(error) < 0.25


def test_it_refuses_once_pyro_is_imported():
    import pyro

    import ppl

    with pytest.raises(RuntimeError, match="Pyro is already imported"):
        ppl.replace_pyro()
    assert sys.modules["pyro"] is pyro
