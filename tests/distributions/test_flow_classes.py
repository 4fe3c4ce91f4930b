"""Flow layers built from networks, against autograd's Jacobians and Pyro."""

import pickle

import pyro
import pyro.distributions.transforms as theirs
import pytest
import torch
from torch.autograd.functional import jacobian
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl.distributions import transforms
from ppl.infer import SVI, Trace_ELBO

KNOTS = [4, 4, 3, 4]
AS_IN_PYRO = {
    "coupling": lambda T, nn: T.AffineCoupling(1, nn.DenseNN(1, [5], [2, 2])),
    "iaf": lambda T, nn: T.AffineAutoregressive(
        nn.AutoRegressiveNN(3, [5], skip_connections=True), -0.1, 0.1
    ),
    "stable": lambda T, nn: T.AffineAutoregressive(nn.AutoRegressiveNN(3, [5, 4]), stable=True),
    "given coupling": lambda T, nn: T.ConditionalAffineCoupling(
        2, nn.ConditionalDenseNN(2, 2, [5])
    ),
    "given iaf": lambda T, nn: T.ConditionalAffineAutoregressive(
        nn.ConditionalAutoRegressiveNN(3, 2, [5])
    ),
    "planar": lambda T, nn: T.planar(3),
    "radial": lambda T, nn: T.radial(3),
    "batch norm": lambda T, nn: T.batchnorm(3).eval(),
}
LAYERS = AS_IN_PYRO | {
    "spline coupling": lambda T, nn: T.SplineCoupling(3, 1, nn.DenseNN(1, [5], [8, 8, 6, 8]), 4),
    "spline": lambda T, nn: T.SplineAutoregressive(3, nn.AutoRegressiveNN(3, [5], KNOTS), 4),
    "given spline": lambda T, nn: T.ConditionalSpline(nn.DenseNN(2, [5], [12, 12, 9]), 3, 4),
    "given spline iaf": lambda T, nn: T.ConditionalSplineAutoregressive(
        3, nn.ConditionalAutoRegressiveNN(3, 2, [5], KNOTS), count_bins=4
    ),
    "block": lambda T, nn: T.block_autoregressive(3, hidden_factors=[2, 3]),
    "block elu": lambda T, nn: T.block_autoregressive(3, activation="ELU", residual="gated"),
    "block leaky": lambda T, nn: T.block_autoregressive(3, activation="LeakyReLU"),
    "block sigmoid": lambda T, nn: T.block_autoregressive(
        3, activation="sigmoid", residual="normal"
    ),
}


def conditioned(layer, context):
    return layer.condition(context) if hasattr(layer, "condition") else layer


def flow(layer):
    return dist.TransformedDistribution(dist.Normal(torch.zeros(3), 1.0).to_event(1), [layer])


@pytest.mark.parametrize("name", LAYERS)
def test_density_follows_the_jacobian_for_own_draws_and_other_values(name):
    module = pickle.loads(pickle.dumps(LAYERS[name](transforms, ppl.nn))).double()
    layer, x = conditioned(module, torch.randn(2).double()), torch.randn(2, 3).double()
    fn, y = flow(layer), layer(x)
    log_jacobians = torch.stack([jacobian(layer, row).slogdet().logabsdet for row in x])
    expected = fn.base_dist.log_prob(x) - log_jacobians
    assert_close(fn.log_prob(y), expected)
    assert_close(fn.log_prob(y.detach()), expected)
    with torch.no_grad():
        assert_close(fn.log_prob(layer(x)), expected)
    # The inverse undoes the layer whatever its parameters, so the round trip has no gradient.
    round_trip = layer.inv(layer(x).clone()).square().sum()
    for grad in torch.autograd.grad(round_trip, list(module.parameters())):
        assert grad.abs().max() < 1e-6


@pytest.mark.parametrize("name", AS_IN_PYRO)
def test_layer_takes_pyros_weights(name):
    ours, peer = LAYERS[name](transforms, ppl.nn), LAYERS[name](theirs, pyro.nn)
    ours.load_state_dict(peer.state_dict())
    x, context, results = torch.randn(4, 3), torch.randn(4, 2), []
    for module in (ours, peer):
        layer = conditioned(module.eval(), context)
        y = layer(x)
        log_jacobian = layer.log_abs_det_jacobian(x, y)
        if name == "batch norm":  # Pyro's is not broadcast over the rows.
            log_jacobian = log_jacobian.expand(y.shape)
        grads = torch.autograd.grad(y.sum() + log_jacobian.sum(), list(module.parameters()))
        results.append(
            [y, log_jacobian.sum(), dict(zip(dict(module.named_parameters()), grads, strict=True))]
        )
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_batch_norm_scores_data_by_their_own_moments():
    data, results = 2 + 3 * torch.randn(20, 3), []
    for layer in (transforms.BatchNorm(3), theirs.BatchNorm(3)):
        results.append([flow(layer).log_prob(data), layer.state_dict()])
    assert_close(*results)
    with pytest.raises(ValueError, match="eval"):
        flow(transforms.BatchNorm(3)).log_prob(data[0])


def test_coupling_of_matrices():
    layer = transforms.AffineCoupling(1, ppl.nn.DenseNN(2, [5], [4, 4]), dim=-2)
    x = torch.randn(3, 2)
    assert_close(layer(x)[0], x[0])
    assert_close(layer.inv(layer(x).clone()), x)
    expected = jacobian(layer, x).view(6, 6).slogdet().logabsdet
    assert_close(layer.log_abs_det_jacobian(x, layer(x)), expected)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_output_depends_on_the_context_and_on_exactly_the_earlier_inputs(size):
    net = ppl.nn.ConditionalAutoRegressiveNN(size, 2, [size, 7], [3], nonlinearity=torch.nn.Tanh())
    plain = ppl.nn.AutoRegressiveNN(
        size, [size], [3], net.get_permutation(), False, torch.nn.Tanh()
    )
    by_input, by_context = jacobian(net, (torch.randn(size), torch.randn(2)))
    places = net.get_permutation().argsort()
    for found in (by_input, jacobian(plain, torch.randn(size))):
        assert ((found != 0) == (places[:, None] > places)).all()
    assert by_context.shape == (3, size, 2) and by_context.all()


def test_masked_linear():
    layer = ppl.nn.MaskedLinear(2, 1, torch.tensor([[0, 1]]), bias=False)
    assert_close(layer(torch.ones(2)), layer.weight[:, 1])


def test_guide_of_every_kind_of_layer_compiles_and_learns():
    names = ["planar", "radial", "coupling", "batch norm", "stable"]
    layers = [LAYERS[name](transforms, ppl.nn) for name in names]
    layers.append(transforms.block_autoregressive(3, hidden_factors=[2], residual="normal"))
    chain = dist.ComposeTransformModule(layers)
    target = dist.Normal(torch.ones(3), 2.0).to_event(1)
    svi = SVI(
        lambda: ppl.sample("z", target),
        lambda: ppl.sample("z", flow(ppl.module("chain", chain))),
        ppl.optim.Adam(lr=0.01),
        Trace_ELBO(num_particles=16, vectorize_particles=True),
    )
    assert svi.run(1000, compile=True, progress_bar=False).losses[-200:].mean().abs() < 0.05
    assert abs(Trace_ELBO(500, vectorize_particles=True).loss(svi.model, svi.guide)) < 0.1


def test_wrong_network_is_named():
    with pytest.raises(ValueError, match="param_dims"):
        transforms.SplineAutoregressive(3, ppl.nn.AutoRegressiveNN(3, [5], KNOTS))(torch.ones(3))
    with pytest.raises(ValueError, match="at least input_dim=3"):
        ppl.nn.AutoRegressiveNN(3, [2])


@pytest.mark.parametrize(("name", "option"), [("Haar", True), ("DiscreteCosine", 1.5)])
def test_frequency_transform_equals_pyros(name, option):
    ours, peer = (getattr(each, f"{name}Transform")(-2, option) for each in (transforms, theirs))
    x = torch.randn(2, 7, 3)
    assert_close([ours(x), ours.inv(x)], [peer(x), peer.inv(x)], atol=1e-4, rtol=0)
    assert jacobian(ours, x[0]).view(21, 21).slogdet().logabsdet.abs() < 1e-4
    assert ours.with_cache() == ours and ours.log_abs_det_jacobian(x, x).tolist() == [0, 0]
