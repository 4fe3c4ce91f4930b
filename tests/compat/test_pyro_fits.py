"""Parameters that Pyro fitted give the same values and densities in ppl, or an error."""

import copy
import io
import pathlib

import pyro
import pyro.infer.autoguide
import pytest
import torch

import ppl
import ppl.distributions as dist

GUIDES = [
    "AutoDelta",
    "AutoNormal",
    "AutoDiagonalNormal",
    "AutoMultivariateNormal",
    "AutoLowRankMultivariateNormal",
    "AutoLaplaceApproximation",
    "AutoNormalMessenger",
]
MATRIX = torch.tensor([[1.0, 0.0], [0.6, 0.8]])
STARTS = {
    "positive": torch.tensor(2.0),
    "softplus_positive": torch.tensor(2.0),
    "unit_interval": torch.tensor(0.2),
    "simplex": torch.tensor([0.2, 0.3, 0.5]),
    "ordered_vector": torch.tensor([-1.0, 0.5, 3.0]),
    "positive_ordered_vector": torch.tensor([0.5, 1.0, 3.0]),
    "sphere": MATRIX[1],
    "lower_cholesky": MATRIX,
    "softplus_lower_cholesky": MATRIX,
    "corr_cholesky": MATRIX,
    "unit_lower_cholesky": MATRIX.tril(-1) + torch.eye(2),
    "corr_matrix": MATRIX @ MATRIX.T,
    "positive_definite": MATRIX @ MATRIX.T,
}


def model_in(library):
    def model():
        spread = library.sample("spread", library.distributions.LogNormal(0.0, 1.0))
        library.sample("shares", library.distributions.Dirichlet(torch.ones(3)))
        with library.plate("groups", 3):
            library.sample("level", library.distributions.Normal(2.0, spread))

    return model


@pytest.fixture
def fitted(tmp_path):
    def fit(kind):
        model = model_in(pyro)
        guide = getattr(pyro.infer.autoguide, kind)(model)
        svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), pyro.infer.Trace_ELBO())
        for _ in range(5):
            svi.step()
        pyro.get_param_store().save(tmp_path / "fit.pt")
        return guide, tmp_path / "fit.pt"

    pyro.clear_param_store()
    yield fit
    pyro.clear_param_store()


@pytest.mark.parametrize("from_file", [True, False])
@pytest.mark.parametrize("kind", GUIDES)
def test_autoguides_carry_over(fitted, kind, from_file):
    theirs, path = fitted(kind)
    ours = getattr(ppl.infer.autoguide, kind)(model_in(ppl))
    if from_file:
        ppl.get_param_store().load(path)
    else:
        ours()
        ppl.get_param_store().set_state(pyro.get_param_store().get_state())
    ours()
    if kind == "AutoLaplaceApproximation":
        torch.testing.assert_close(ours(), theirs())
    else:
        torch.testing.assert_close(dict(ours.median()), dict(theirs.median()))
    if hasattr(theirs, "scale"):
        expected = theirs.get_posterior()
        point = expected.sample()
        torch.testing.assert_close(ours.get_posterior().log_prob(point), expected.log_prob(point))
    torch.testing.assert_close(
        dict(ppl.get_param_store().items()), dict(pyro.get_param_store().items())
    )


@pytest.mark.parametrize("name", STARTS)
def test_constraints_mean_the_same(fitted, tmp_path, name):
    constraint = getattr(pyro.distributions.constraints, name)
    pyro.param("x", STARTS[name].clone(), constraint).unconstrained().data.mul_(1.5)
    pyro.get_param_store().save(tmp_path / "x.pt")
    ppl.get_param_store().load(tmp_path / "x.pt")
    found = ppl.param("x", STARTS[name], getattr(dist.constraints, name))
    torch.testing.assert_close(found, pyro.param("x"))


@pytest.mark.parametrize("is_set_up", [True, False])
def test_a_flow_is_refused(fitted, is_set_up):
    _, path = fitted("AutoIAFNormal")
    guide = ppl.infer.autoguide.AutoIAFNormal(model_in(ppl))
    if is_set_up:
        guide()
    with pytest.raises(ValueError, match="fit from Pyro has values for 'AutoIAFNormal'"):
        ppl.get_param_store().load(path)
        guide()


def test_no_code_of_a_pickle_runs(tmp_path):
    class Touching:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "touched",)

    torch.save({"params": {}, "constraints": Touching()}, tmp_path / "x.pt")
    with pytest.raises(ValueError, match="never runs a pickle's code"):
        ppl.get_param_store().load(tmp_path / "x.pt")
    assert not (tmp_path / "touched").exists()


def test_a_constraint_of_a_state_serves_as_one():
    ppl.param("x", torch.tensor(3.0), dist.constraints.interval(2.0, torch.tensor(6.0)))
    state = copy.deepcopy(ppl.get_param_store().get_state())
    constraint = state["constraints"]["x"]
    assert dist.transform_to(constraint)(torch.tensor(0.0)) == 4
    assert constraint.check(torch.tensor([1.0, 5.0])).tolist() == [False, True]
    assert ppl.param("y", torch.tensor(4.0), constraint).unconstrained() == 0
    torch.save(state, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())) == state
