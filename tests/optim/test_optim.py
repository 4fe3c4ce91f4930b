import copy
import gc
import pickle
import signal
import weakref
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

import ppl
from ppl import optim
from ppl.optim import rules

OPTIMIZERS = [
    name
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and torch.optim.Optimizer in value.__mro__[1:]
]
DENSE = [name for name in OPTIMIZERS if name not in ("LBFGS", "SparseAdam")]
SCHEDULES = {
    "ConstantLR": {"total_iters": 4},
    "CosineAnnealingLR": {"T_max": 5},
    "CosineAnnealingWarmRestarts": {"T_0": 2, "T_mult": 2},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2},
    "ExponentialLR": {"gamma": 0.5},
    "LambdaLR": {"lr_lambda": lambda epoch: 1 / (1 + epoch)},
    "LinearLR": {},
    "MultiStepLR": {"milestones": [2, 5]},
    "MultiplicativeLR": {"lr_lambda": lambda epoch: 0.8},
    "OneCycleLR": {"max_lr": 0.3, "total_steps": 10},
    "PolynomialLR": {"total_iters": 9},
    "ReduceLROnPlateau": {"patience": 1},
    "StepLR": {"step_size": 2},
}
PARTS = [partial(lr_scheduler.LinearLR), partial(lr_scheduler.StepLR, step_size=2)]


def leaf(name="weight", value=None):
    value = torch.tensor([[1.0, -2.0], [0.5, 3.0]]) if value is None else value
    return ppl.param(name, value.double()).unconstrained()


def descend(optimizer, param, steps):
    """Minimises a quartic with a ppl or torch optimizer, or with a torch scheduler's."""
    for _ in range(steps):
        param.grad = param.detach() ** 3
        if isinstance(optimizer, optim.PyroOptim):
            optimizer([param])
        else:
            getattr(optimizer, "optimizer", optimizer).step()
        if isinstance(optimizer, optim.PyroLRScheduler | lr_scheduler.LRScheduler):
            optimizer.step(*([1.0] if "Plateau" in type(optimizer).__name__ else []))
    return param.detach().clone()


def scheduled(name, base):
    options = {
        **SCHEDULES,
        "ChainedScheduler": {"schedulers": PARTS},
        "SequentialLR": {"schedulers": PARTS, "milestones": [4]},
    }[name]
    return getattr(optim, name)({"optimizer": base, "optim_args": {"lr": 0.1}, **options})


def test_everything_in_torch_is_offered():
    assert {*OPTIMIZERS, *lr_scheduler.__all__} - {"LRScheduler"} <= set(optim.__all__)


@pytest.mark.parametrize("name", DENSE)
def test_optimizer_equals_torch(name):
    twin = leaf("twin")
    expected = descend(getattr(torch.optim, name)([twin], lr=0.05), twin, 4)
    torch.testing.assert_close(descend(getattr(optim, name)(lr=0.05), leaf(), 4), expected)


@pytest.mark.parametrize("base", [torch.optim.Adam, torch.optim.SGD, torch.optim.Adamax])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule_equals_torch(name, base):
    twin = leaf("twin")
    expected = descend(
        getattr(lr_scheduler, name)(base([twin], lr=0.1), **SCHEDULES[name]), twin, 7
    )
    torch.testing.assert_close(descend(scheduled(name, base), leaf(), 7), expected)


@pytest.mark.parametrize("name", ["ChainedScheduler", "SequentialLR"])
def test_combined_schedule_equals_torch(name):
    twin = leaf("twin")
    adam = torch.optim.Adam([twin], lr=0.1)
    options = {"milestones": [4]} if name == "SequentialLR" else {}
    parts = [make(adam) for make in PARTS]
    expected = descend(
        getattr(lr_scheduler, name)(optimizer=adam, schedulers=parts, **options), twin, 7
    )
    torch.testing.assert_close(descend(scheduled(name, optim.Adam), leaf(), 7), expected)


@pytest.mark.parametrize("name", ["SparseAdam", "SGD", "Adagrad"])
def test_sparse_gradient_moves_only_its_rows(name):
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    table(torch.tensor([1, 1])).sum().backward()
    getattr(optim, name)({"lr": 0.1}, {"clip_value": 1.0})([table.weight])
    torch.testing.assert_close(table.weight.flatten(), torch.tensor([0.0, -0.1, 0.0]))


@pytest.mark.parametrize("name", ["LBFGS", "SGD", "Adamax"])
def test_closure_supplies_the_gradient(name):
    def closure(param):
        param.grad = None
        loss = param.pow(4).sum()
        loss.backward()
        return loss

    param, twin = leaf(), leaf("twin")
    getattr(optim, name)(lr=0.01)([param], partial(closure, param))
    getattr(torch.optim, name)([twin], lr=0.01).step(partial(closure, twin))
    torch.testing.assert_close(param, twin)


def test_per_parameter_arguments_by_name():
    net = ppl.module("net", torch.nn.Linear(1, 1, bias=False))
    params, seen = [leaf("a.b"), net.weight], []
    optim.SGD(lambda name: seen.append(name) or {}).prepare(params)
    optim.SGD(lambda module, name: seen.append((module, name)) or {}).prepare(params)
    assert seen == ["a.b", "net.weight", ("a.b", "a.b"), ("net", "weight")]


def test_per_parameter_arguments_apply():
    params = [leaf(name, torch.zeros(2)) for name in ("fast", "slow")]
    sgd = optim.SGD(
        lambda name: {"lr": 1.0 if name == "fast" else 0.1},
        lambda module, name: {"clip_value": 1.5, "clip_norm": 2.0} if name == "fast" else {},
    )
    sgd.update(params, [torch.tensor([3.0, 4.0]).double()] * 2)
    assert torch.cat(params).tolist() == pytest.approx([-1.2, -1.5, -0.3, -0.4])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.Adam(0.01), "must be a dict"),
        (lambda: optim.Adam({"lr": 0.1}, lr=0.2), "both"),
        (lambda: optim.Adam({}, {"clip": 1.0}), "clip_norm"),
        (lambda: optim.Adam(lambda name: None).prepare([leaf()]), "weight"),
        (lambda: optim.Adamax(rate=0.1).prepare([leaf()]), "weight"),
        (lambda: optim.StepLR({"step_size": 1}), "optimizer"),
        (lambda: optim.StepLR(optimizer=optim.Adam(), step_size=1), "class"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_scheduler_takes_keywords():
    sgd = optim.ExponentialLR(optimizer=optim.SGD, optim_args={"lr": 0.4}, gamma=0.5)
    descend(sgd, param := leaf(), 2)
    assert sgd.optim_objs[param].get_last_lr() == [0.1]


def test_rate_can_be_changed_by_hand():
    param, rate = leaf(value=torch.zeros(())), torch.tensor(1.0)
    by_tensor, by_group = optim.SGD(lr=rate), optim.SGD(lr=1.0)
    by_tensor.prepare([param])
    by_group.prepare([param])
    rate.fill_(0.5)
    by_group.optim_objs[param].param_groups[0]["lr"] *= 0.25
    for optimizer in (by_tensor, by_group):
        optimizer.update([param], [torch.ones_like(param)])
    assert param.item() == -0.75


RESUMABLE = {
    **{name: getattr(optim, name) for name in [*DENSE, "AdagradRMSProp"]},
    "ClippedAdam": partial(optim.ClippedAdam, lrd=0.5),
    **{
        f"{name}-{base.__name__}": partial(scheduled, name, base)
        for name in [*SCHEDULES, "ChainedScheduler", "SequentialLR"]
        for base in (torch.optim.SGD, torch.optim.Adamax)
    },
}


@pytest.mark.parametrize("name", RESUMABLE)
def test_save_and_load_resume_exactly(name, tmp_path):
    first, param = RESUMABLE[name](), leaf()
    middle = descend(first, param, 3)
    first.save(tmp_path / "optim")
    expected = descend(first, param, 4)
    for optimizer in (first, RESUMABLE[name]()):
        param.detach().copy_(middle)
        optimizer.load(tmp_path / "optim")
        assert torch.equal(descend(optimizer, param, 4), expected)


def test_schedule_advances_between_loading_and_the_first_update():
    first, second = (scheduled("ExponentialLR", torch.optim.SGD) for _ in range(2))
    descend(first, param := leaf(), 1)
    second.set_state(first.get_state())
    second.step()
    second.prepare([param])
    assert second.optim_objs[param].get_last_lr() == [0.1 / 4]


def test_state_is_a_snapshot_that_torch_can_load(tmp_path):
    descend(adam := optim.Adam(), leaf(), 1)
    state = adam.get_state()
    descend(adam, leaf(), 1)
    torch.save(state, tmp_path / "state")
    assert torch.load(tmp_path / "state")["weight"]["state"][0]["step"] == 1


def test_state_of_another_optimizer_or_shape_changes_nothing():
    descend(sgd := optim.SGD(), leaf(), 1)
    descend(wide := optim.Adam(), leaf(), 1)
    states = sgd.get_state(), wide.get_state()
    ppl.clear_param_store()
    descend(adam := optim.Adam(), leaf(value=torch.ones(3)), 2)
    for state, message in zip(states, ("SGD", "shape"), strict=True):
        with pytest.raises(ValueError, match=f"weight.*{message}"):
            adam.set_state(state)
        assert adam.get_state()["weight"]["state"][0]["step"] == 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("name", ["Adam", "Adamax", "StepLR-SGD"])
def test_copy_continues_like_the_original(name, clone):
    descend(optimizer := RESUMABLE[name](), param := leaf(), 3)
    copies = clone((optimizer, param))
    assert torch.equal(descend(*copies, 3), descend(optimizer, param, 3))


@pytest.mark.parametrize("name", ["Adam", "Adamax", "StepLR-SGD", "StepLR-Adamax"])
def test_cleared_parameter_and_its_state_are_freed(name):
    descend(optimizer := RESUMABLE[name](), leaf(), 1)
    ref = weakref.ref(leaf())
    ppl.clear_param_store()
    gc.collect()
    assert ref() is None
    assert optimizer.get_state() == {}


def test_ctrl_c_waits_for_the_end_of_an_update(monkeypatch):
    apply = rules.SGD.apply

    def interrupted(self, batch):
        signal.raise_signal(signal.SIGINT)
        apply(self, batch)

    monkeypatch.setattr(rules.SGD, "apply", interrupted)
    params = [leaf(name, torch.zeros(())) for name in ("a", "bb")]
    with pytest.raises(KeyboardInterrupt):
        optim.SGD(lambda name: {"lr": len(name)}).update(params, [torch.ones(()).double()] * 2)
    assert [param.item() for param in params] == [-1, -2]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_failure_in_a_torch_optimizer_undoes_the_whole_update():
    failures = [False, False, False, True]

    class Fragile(torch.optim.Adamax):
        def step(self):
            super().step()
            if failures.pop(0):
                raise KeyboardInterrupt

    fragile, params = optim.PyroOptim(Fragile, {}), [leaf("a"), leaf("b")]
    grads = [torch.ones_like(param) for param in params]
    fragile.update(params, grads)
    before = copy.deepcopy(params), fragile.get_state()["a"]["state"]
    with pytest.raises(KeyboardInterrupt):
        fragile.update(params, grads)
    torch.testing.assert_close((params, fragile.get_state()["a"]["state"]), before, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", [optim.Adam, optim.Adamax])
def test_non_finite_gradient_of_a_hand_written_loop_reaches_nothing(optimizer):
    good, bad, rule = ppl.param("good", 1.0), ppl.param("bad", 1.0), optimizer(lr=0.1)
    good.grad, bad.grad = torch.tensor(1.0), torch.tensor(torch.nan)
    with pytest.warns(RuntimeWarning, match="not finite for parameter 'bad'"):
        rule([good, bad])
    assert (good, bad, rule.get_state()) == (1, 1, {})


def test_zero_in_a_simplex_survives_weight_decay():
    start, rule = torch.tensor([0.0, 1.0, 1.0]), optim.Adam(lr=0.1, weight_decay=0.1)
    shares = ppl.param("shares", start, torch.distributions.constraints.simplex)
    shares[1].backward()
    rule([shares.unconstrained()])
    assert ppl.param("shares")[0] == 0 < ppl.param("shares")[1] < 0.5
