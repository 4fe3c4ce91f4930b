import abc
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pyro
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ppl
from ppl import distributions as dist
from ppl import poutine
from ppl.distributions import constraints
from ppl.nn import PyroModule, PyroModuleList, PyroParam, PyroSample, pyro_method, to_pyro_module_
from ppl.nn.module import clear

store = ppl.get_param_store()


class Offset(PyroModule):
    def __init__(self, start, name=""):
        super().__init__(name)
        self.shift = PyroParam(torch.tensor(start), constraints.positive)

    def forward(self):
        return self.shift


def sites(program, *args):
    return list(poutine.trace(program).get_trace(*args))[1:-1]


def build(lib):
    d, n = lib.distributions, lib.nn

    class Network(n.PyroModule):
        def __init__(self):
            super().__init__("net")
            self.gain = n.PyroParam(torch.ones(4, 2), constraints.positive, event_dim=1)
            self.bayes = n.PyroModule[nn.Linear](2, 2)
            self.bayes.bias = n.PyroSample(d.Normal(0.0, 1.0).expand([2]).to_event(1))
            self.plain = nn.Linear(2, 2)
            self.stack = n.PyroModuleList([n.PyroModule[nn.Linear](2, 2) for _ in range(3)])
            self.square = n.PyroSample(lambda self: self.noise**2)

        @n.PyroParam(constraint=constraints.positive)
        def width(self):
            return torch.tensor(2.0)

        @n.PyroSample
        def noise(self):
            return d.Normal(0.0, self.width)

        def forward(self):
            x = self.plain(self.bayes(torch.ones(2) * (self.noise + self.square)))
            for layer in self.stack[1:]:
                x = layer(x)
            with lib.plate("rows", 4, subsample=torch.tensor([3, 0])):
                return x * self.gain

    return Network()


def test_names_values_and_state_dict_equal_pyros():
    def run(lib):
        lib.clear_param_store()
        lib.set_rng_seed(0)
        network = build(lib)
        trace = lib.poutine.trace(network).get_trace()
        values = {name: site["value"] for name, site in trace.nodes.items() if "value" in site}
        return values, dict(network.state_dict()), dict(network.named_pyro_params())

    assert_close(run(ppl), run(pyro))


def test_a_sample_is_drawn_once_in_each_call_and_thread():
    together = threading.Barrier(2, timeout=120)

    class Noise(PyroModule):
        value = PyroSample(dist.Normal(0.0, 1.0))

        @pyro_method
        def twice(self, _):
            first = self.value
            together.wait()
            return first, self.value

    with ThreadPoolExecutor(2) as pool:
        (a, b), (c, d) = pool.map(Noise().twice, range(2))
    assert a == b != c == d


def test_a_sample_read_outside_a_call_is_still_a_site():
    holder = PyroModule()
    holder.value = PyroSample(dist.Normal(0.0, 1.0))
    assert sites(lambda: holder.value) == ["value"]


def test_plain_layers_of_a_container_are_registered():
    network = PyroModule[nn.Sequential](nn.Linear(2, 2, bias=False), nn.ReLU())
    assert sites(network, torch.ones(2)) == ["0$$$weight"]


def test_a_shared_child_is_registered_from_either_parent():
    class Parent(PyroModule):
        def forward(self):
            return self.child.shift

    first, second = Parent("first"), Parent("second")
    first.child = second.child = Offset(1.0)
    assert sites(first) == sites(second) == ["second.child.shift"]


def test_second_live_module_is_reported():
    first, second = Offset(1.0), Offset(2.0)
    first()
    with pytest.warns(UserWarning, match="'shift' belongs to another module"):
        assert second() == first()
    store.clear()
    wide = Offset([1.0, 2.0])
    first()
    with pytest.raises(ValueError, match=r"'shift'.*\(2,\)"):
        wide()


def test_a_rebuilt_module_resumes_from_the_store_until_cleared():
    Offset(1.0)()
    rebuilt = Offset(2.0)
    assert rebuilt() == 1
    clear(rebuilt)
    assert Offset(2.0)() == 2


@pytest.mark.parametrize("called", [False, True])
def test_loading_reaches_a_module_before_or_after_its_first_call(called):
    Offset(3.0, "offset")()
    state, module = store.get_state(), Offset(1.0, "offset")
    store.clear()
    if called:
        module()
    store.set_state(state)
    assert_close([module.shift, module()], [torch.tensor(3.0)] * 2)
    assert ppl.param("offset.shift").unconstrained() is module.shift_unconstrained


def test_buffers_are_part_of_the_state():
    saved, fresh = PyroModule[nn.BatchNorm1d](2), PyroModule[nn.BatchNorm1d](2).eval()
    x = torch.randn(5, 2)
    saved(x)
    state = store.get_state()
    store.clear()
    store.set_state(state)
    assert_close(fresh(x), nn.functional.batch_norm(x, saved.running_mean, saved.running_var))


def test_assignment_and_deletion_reach_the_store():
    module = Offset(1.0)
    module()
    module.shift = torch.tensor(2.0)
    assert ppl.param("shift") == 2
    store["shift"] = torch.tensor(4.0)
    assert module.shift == 4
    with pytest.raises(ValueError, match="'shift'"):
        module.shift = torch.tensor(-1.0)
    module.shift = PyroParam(torch.zeros(3))
    assert module().shape == (3,)
    del module.shift
    assert not store
    assert not list(module.parameters())


def test_a_declaration_in_forward_keeps_what_was_learnt():
    class Late(PyroModule):
        def forward(self):
            self.level = PyroParam(torch.zeros(()))
            return self.level

    module = Late()
    assert module() is module()


def test_an_exception_ends_the_call():
    class Failing(PyroModule):
        def forward(self, drawn):
            drawn.append(self.value)
            raise KeyboardInterrupt

    module, drawn = Failing(), []
    module.value = PyroSample(dist.Normal(0.0, 1.0))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            module(drawn)
    assert drawn[0] != drawn[1]


def test_module_local_parameters_are_traced_but_not_stored():
    ppl.settings.set(module_local_params=True)
    first, second, network = Offset(1.0), Offset(2.0), build(ppl)
    assert (first(), second()) == (1, 2)
    trace = poutine.trace(network, param_only=True).get_trace()
    assert trace.nodes["net.plain$$$bias"]["value"].unconstrained() is network.plain.bias
    assert trace.nodes["net.gain"]["value"].unconstrained() is network.gain_unconstrained
    assert not store


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_mixed_module_can_be_copied(clone):
    layer, x = PyroModule[nn.Linear](2, 2), torch.ones(2)
    expected, twin = layer(x), clone(layer)
    store.clear()
    assert type(twin) is PyroModule[nn.Linear]
    assert_close(twin(x), expected)
    assert ppl.param("weight").unconstrained() is twin.weight is not layer.weight


def test_conversion_in_place_names_every_level():
    network = nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.GRU(2, 1, bias=False))
    to_pyro_module_(network)
    network[1].weight_hh_l0 = PyroSample(dist.Normal(0.0, 1.0).expand([3, 1]).to_event(2))
    trace = poutine.trace(network).get_trace(torch.ones(4, 2))
    assert trace.param_nodes == ["0.0.weight", "0.0.bias", "1.weight_ih_l0"]
    assert trace.stochastic_nodes == ["1.weight_hh_l0"]
    assert network(torch.ones(4, 2))[1] != trace.nodes["_RETURN"]["value"][1]


def test_list_items_are_named_by_position():
    items = PyroModuleList([Offset(1.0), Offset(2.0)])
    items.append(Offset(3.0))
    items.insert(0, Offset(4.0))
    assert sites(lambda: [item() for item in items[1:]]) == ["1.shift", "2.shift", "3.shift"]
    assert sites(items[0]) == ["0.shift"]


def test_functional_call_leaves_the_store_alone():
    layer = PyroModule[nn.Linear](1, 1, bias=False)
    layer(torch.ones(1))
    assert torch.func.functional_call(layer, {"weight": torch.tensor([[3.0]])}, torch.ones(1)) == 3
    assert ppl.param("weight") is layer.weight


@pytest.mark.parametrize("param_dims", [[3], [1, 1], [2, 3]])
@pytest.mark.parametrize("context", [(), (torch.ones(1),)])
def test_dense_networks_equal_pyros(param_dims, context):
    def run(lib):
        lib.set_rng_seed(0)
        family = lib.nn.ConditionalDenseNN if context else lib.nn.DenseNN
        return family(2, *map(len, context), [4, 4], param_dims)(torch.randn(5, 2), *context)

    assert_close(run(ppl), run(pyro))


@pytest.mark.parametrize("how", ["attribute", "add_module", "list", "dict"])
def test_a_new_submodule_brings_its_own_values(how):
    family = PyroModule()
    family.items = PyroModuleList([Offset(1.0)])
    family.table = PyroModule[nn.ModuleDict]({"x": Offset(1.0)})
    family.child = Offset(1.0)
    family.forward = lambda: float((family.child() * family.items[0]() * family.table["x"]()).data)
    assert family() == pytest.approx(1.0)
    if how == "attribute":
        family.child = Offset(3.0)
    elif how == "add_module":
        family.add_module("child", Offset(3.0))
    elif how == "list":
        family.items[0] = Offset(3.0)
    else:
        family.table["x"] = Offset(3.0)
    assert family() == pytest.approx(3.0)


def test_the_metaclass_combines_with_abc_in_every_way():
    class Abstract(abc.ABC):
        @abc.abstractmethod
        def forward(self): ...

    class First(type(PyroModule), abc.ABCMeta): ...

    class Last(abc.ABCMeta, type(PyroModule)): ...

    for meta in First, Last, type(PyroModule):
        with pytest.raises(TypeError, match="abstract"):
            meta("Unfinished", (Abstract, PyroModule), {})()
        assert meta("Finished", (Offset, Abstract), {})(2.0)().item() == pytest.approx(2.0)

    class Unenforced(Offset):
        @abc.abstractmethod
        def unused(self): ...

    class Foreign(nn.Linear, metaclass=type("Other", (type,), {})): ...

    assert Unenforced(2.0, "other")().item() == pytest.approx(2.0)
    assert sites(PyroModule[Foreign](1, 1), torch.ones(1)) == ["weight", "bias"]


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_a_recurrent_module_is_copied_after_a_call(kind):
    net, x = PyroModule[kind](2, 3), torch.ones(4, 1, 2)
    net.bias_hh_l0 = PyroParam(torch.full_like(net.bias_hh_l0.data, 0.5), constraints.positive)
    expected = net(x)[0]
    for twin in copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        ppl.clear_param_store()
        actual = twin(x)[0]
        assert_close(actual, expected)
        actual.sum().backward()
        assert twin.bias_hh_l0_unconstrained.grad.any()
    assert net.bias_hh_l0_unconstrained.grad is None


def test_priors_follow_a_change_of_dtype():
    shared = dist.LogNormal(torch.zeros(1, 2), 1.0).to_event(2)
    net = PyroModule[nn.Linear](2, 1)
    net.weight = PyroSample(shared)
    net.bias = PyroSample(lambda self: dist.Uniform(0.0, 1.0).expand([1]).to_event(1))
    for dtype in torch.float64, torch.float32:
        trace = poutine.trace(net.to(dtype).cpu()).get_trace(torch.ones(2, dtype=dtype))
        assert {trace.nodes[name]["value"].dtype for name in ("weight", "bias")} == {dtype}
        assert shared().dtype == torch.float32
