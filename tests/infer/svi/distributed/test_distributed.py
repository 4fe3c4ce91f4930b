"""Data-parallel SVI, on real ranks that talk over loopback.

Each ``case_*`` function runs on every rank of a new job. The ranks are forked from one server that
has imported torch, so a job starts in a fraction of a second.
"""

import itertools
import math
import multiprocessing
import os
import pickle
import re
import runpy
import signal
import socket
import sys
import threading
import traceback
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ppl
import ppl.distributions as dist
from ppl import optim, poutine
from ppl.infer import MCMC, NUTS, SVI, JitTrace_ELBO, Trace_ELBO, ranks
from ppl.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal
from ppl.infer.mcmc import ConvergenceWarning
from ppl.infer.ranks import RankError
from ppl.infer.svi.distributed.flat_gradient import FlatGradient

pytestmark = pytest.mark.skipif(os.name != "posix", reason="ranks are forked")

PATIENCE = 200  # Seconds, which only a hang uses up.
DATA = torch.linspace(-2.0, 6.0, 12) ** 2 / 6  # Sorted in part, so that shards are unlike.
EXAMPLES = Path(__file__).parents[4] / "examples"


@pytest.fixture
def launch(tmp_path):
    """Runs a case on each rank, and gives its results: None for a rank that was killed."""
    context, jobs = multiprocessing.get_context("forkserver"), itertools.count()
    context.set_forkserver_preload(["ppl.infer", "pytest", "ppl.compiler.llvm.engine"])

    def launch(case, *args, size=2, port=None):
        stem = tmp_path / f"job{next(jobs)}"
        processes = [
            context.Process(
                target=runpy.run_path,
                args=(__file__, {"JOB": (case.__name__, args, rank, size, stem, port)}, "a rank"),
            )
            for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(PATIENCE)
                assert process.exitcode in (0, -signal.SIGKILL)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        files = [stem.with_suffix(f".{rank}") for rank in range(size)]
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]

    return launch


def be_a_rank(case, args, rank, size, stem, port):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    os.chdir(stem.parent)
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, RANK=str(rank), WORLD_SIZE=str(size))
    if port is None:
        store, timeout = stem.as_uri(), timedelta(seconds=PATIENCE / 2)
        torch.distributed.init_process_group("gloo", store, timeout, size, rank)
    else:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    ppl.set_rng_seed(0)
    warnings.simplefilter("error")
    try:
        result = globals()[case](rank, *args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    stem.with_suffix(f".{rank}").write_bytes(pickle.dumps(result))
    os._exit(0)


def shard(rank):
    """Of unequal sizes, too."""
    return DATA.tensor_split({1: [], 2: [8], 3: [3, 8]}[ranks.size()])[rank]


def model(data):
    level = ppl.sample("level", dist.Normal(0.0, 1.0))
    with ppl.plate("rows", len(DATA), subsample=data):
        ppl.sample("reading", dist.Normal(level, 1.0), obs=data)


def no_guide(*args):
    pass


def make(model=model, guide=None, optimizer=None, elbo=None):
    ppl.clear_param_store()
    guide, optimizer = guide or AutoNormal(model), optimizer or optim.Adam(lr=0.05)
    return SVI(model, guide, optimizer, elbo or Trace_ELBO(), distributed=True)


def run(svi, steps, *args, compile=True, **options):
    return svi.run(steps, *args, compile=compile, progress_bar=False, **options)


def parameters():
    return {name: value.tolist() for name, value in ppl.get_param_store().items()}


def same(results):
    assert all(result == results[0] for result in results)
    return results[0]


def case_gradient(rank, compiled):
    noise = torch.zeros(())

    def guide(data):
        loc, scale = ppl.param("loc", torch.tensor([0.3, 0.7]) + rank)
        level = ppl.sample("level", dist.Normal(loc, scale))
        noise.copy_(((level - loc) / scale).detach())

    svi, steps = make(model, guide, optim.SGD(lr=0.01), compiled and JitTrace_ELBO()), []
    for _ in range(3):
        steps.append((svi.step(shard(rank)), noise.item(), ppl.param("loc").tolist()))
    assert svi.compile_report.compiled == compiled
    return steps, shard(rank)


@pytest.mark.parametrize(("size", "compiled"), [(2, False), (3, True)])
def test_averaged_gradient_is_that_of_one_process_at_the_same_draws(launch, size, compiled):
    results = launch(case_gradient, compiled, size=size)
    shards, expected = [data for _, data in results], torch.tensor([0.3, 0.7])
    normal = torch.distributions.Normal
    for step in zip(*(steps for steps, _ in results), strict=True):
        losses, noises, values = zip(*step, strict=True)
        assert len(set(noises)) == size
        loc, scale = leaf = expected.requires_grad_()
        loss = 0
        for noise, data in zip(noises, shards, strict=True):
            level = loc + scale * noise
            kl = normal(loc, scale).log_prob(level) - normal(0.0, 1.0).log_prob(level)
            loss += kl * len(data) / len(DATA) - normal(level, 1.0).log_prob(data).sum()
        expected = (leaf - 0.01 * torch.autograd.grad(loss, leaf)[0]).detach()
        assert same(losses) == pytest.approx(loss.item(), rel=1e-5)
        assert same(values) == pytest.approx(expected.tolist(), abs=1e-5)


def case_conjugate(rank):
    guide = AutoNormal(model)
    svi = make(model, guide, optim.ClippedAdam(lr=0.05, lrd=0.997, clip_norm=1e3))
    run(svi, 2, shard(rank))
    with mock.patch.object(FlatGradient, "exchange", wraps=svi._step.team.flat.exchange) as spy:
        result = run(svi, 1500, shard(rank), compile="auto")
    assert spy.call_count == 1500 + 2  # The run's start and end.
    assert (result.compiled, result.compilations, result.torch_operators) == (True, 1, ())
    assert svi._step._update.report.compiled
    return parameters(), result.losses.tolist()


def test_conjugate_posterior_from_unlike_shards(launch):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    values, _ = same(launch(case_conjugate, port=port))
    assert values["AutoNormal.locs.level"] == pytest.approx(DATA.sum().item() / 13, abs=0.04)
    assert values["AutoNormal.scales.level"] == pytest.approx(13**-0.5, abs=0.03)


def case_checkpoints(rank, steps, killed_at=None):
    def weight(step):
        if step == killed_at and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return 1.0

    svi = make(elbo=Trace_ELBO(kl_weight=weight))
    if Path("fit").exists():
        svi.load("fit" if rank == 0 else "not on this machine")
    began = svi.step_count
    try:
        run(svi, steps - began, shard(rank), checkpoint="fit", checkpoint_every=10)
    except RankError as error:
        return str(error)
    return began, svi.step_count, parameters()


def test_killed_rank_and_a_restart_lose_nothing_since_the_last_checkpoint(launch, tmp_path):
    _, _, unbroken = same(launch(case_checkpoints, 40))
    (tmp_path / "fit").unlink()
    survivor, killed = launch(case_checkpoints, 40, 25)
    assert killed is None
    assert "lost contact" in survivor
    assert same(launch(case_checkpoints, 40)) == (20, 40, unbroken)
    assert same(launch(case_checkpoints, 40, size=3)) == (40, 40, unbroken)
    assert same(launch(case_checkpoints, 45, size=3))[:2] == (40, 45)
    assert same(launch(case_checkpoints, 50, size=1))[:2] == (45, 50)


def case_restart(rank):
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    threading.Event().wait(0.2 * rank)  # So that rank 0 looks before rank 1 has written.
    ranks.join(timeout=60)
    return ranks.all_gather(rank)


def test_restarted_ranks_ignore_what_dead_ones_left_in_torchruns_store(launch):
    agent = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    for size in (2, 3, 2):
        assert same(launch(case_restart, size=size, port=agent.port)) == list(range(size))


def case_splitting(rank):
    found = []
    for counts in ([9], [1, 5, 3], [2, None, None, 5]):
        ppl.set_rng_seed(0)
        svi = make(elbo=JitTrace_ELBO())
        for count in counts:
            run(svi, count, shard(rank)) if count else svi.step(shard(rank))
        found.append((parameters(), torch.rand(()).item()))
    return same(found)


def test_result_and_global_stream_do_not_depend_on_how_steps_are_split(launch):
    same(launch(case_splitting))


def case_silent_rank(rank):
    svi = make()
    svi.step(shard(rank))
    if rank:
        while not Path("gave up").exists():
            threading.Event().wait(0.05)
        return
    c10d = torch.distributed.distributed_c10d  # Before torch 2.14, the name is private.
    (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(timedelta(seconds=0.2))
    try:
        with pytest.raises(RankError, match="timeout"):
            svi.step(shard(rank))
    finally:
        Path("gave up").touch()


def test_silent_rank_stops_the_others_at_the_timeout(launch):
    launch(case_silent_rank)


def case_non_finite(rank):
    def model(root):
        ppl.factor("root", (ppl.param("gain", torch.tensor(1.0)) * root).sqrt())

    for elbo in (Trace_ELBO(), JitTrace_ELBO()):
        adam = optim.Adam(lr=0.1)
        svi = make(model, no_guide, adam, elbo)
        for _ in range(2):
            before = parameters() or {"gain": 1.0}
            with pytest.warns(RuntimeWarning, match="skipped.*rank 1.*'gain'.*'root'"):
                svi.step(torch.tensor(1.0 - rank))
            assert parameters() == before
            svi.step(torch.tensor(1.0))
        assert (svi.step_count, adam.get_state()["gain"]["state"][0]["step"]) == (4, 2)
        assert svi.compile_report.compiled == elbo.jit
        found = parameters()

        svi = make(
            lambda x: ppl.factor("f", ppl.param("w", torch.tensor(0.0)) * x), no_guide, None, elbo
        )
        for _ in range(2):
            with pytest.warns(RuntimeWarning, match="overflows"):
                svi.step(torch.tensor(3e38))
            svi.step(torch.tensor(1.0))
        assert parameters() == {"w": pytest.approx(0.1)}
    return found


def test_non_finite_step_on_one_rank_is_rejected_on_all(launch):
    assert same(launch(case_non_finite))["gain"] == pytest.approx(1.2, abs=0.01)


def case_disagreements(rank):
    def declaring(name="w", size=2, **options):
        ppl.factor("f", ppl.param(name, torch.ones(size), **options).sum())

    bounded = partial(declaring, constraint=dist.constraints.less_than(2 + rank))
    for model, message in [
        (partial(declaring, size=2 + rank), r"'w' \(shape \(2,\).* on rank 0; shape \(3,\)"),
        (partial(declaring, name=f"w{rank}"), "'w0'.*absent on rank 1"),
        (bounded, "'w'.*upper_bound"),
    ]:
        with pytest.raises(RankError, match=message):
            make(model, no_guide).step()
    with pytest.raises(ValueError, match="new parameters at every call"):
        make(lambda: ppl.clear_param_store() or declaring(), no_guide).step()
    with pytest.raises(RankError, match=r"Adam.*SGD"):
        make(declaring, no_guide, optim.SGD(lr=0.1) if rank else None).step()
    svi = make(declaring, no_guide, elbo=JitTrace_ELBO())
    svi.step()
    with pytest.raises(RankError, match=r"'late' \(absent on rank 0"):
        svi.step("late" if rank else "w")
    svi.step("late")
    with pytest.raises(RankError, match=r"run of 3 steps.*run of 4 steps"):
        run(svi, 3 + rank)
    with pytest.raises(RankError, match="rank 1 is taking a step"):
        svi.step() if rank else run(svi, 3)
    svi.step("late" if rank else "w")  # A known parameter may sit a step out.
    known = parameters()
    for steps in (1, 300):
        svi = make(declaring, no_guide, optim.SGD(lr=1 + rank))
        with pytest.raises(RankError, match="different values of parameter 'w'"):
            run(svi, steps, compile=False)
        assert svi.step_count <= 2
    run(make(declaring, no_guide, optim.SGD(lr=0.1 + 1e-6 * rank)), 3, compile=False)
    return known, parameters()


def test_disagreement_is_an_error_on_all_ranks(launch):
    same(launch(case_disagreements))


def case_exceptions(rank):
    svi = make(elbo=JitTrace_ELBO())
    for _ in range(2):  # Before the ranks have agreed on parameters, and after.
        with pytest.raises(ValueError if rank else RankError, match="reading"):
            svi.step(shard(rank) * (math.nan if rank else 1))
        svi.step(shard(rank))
    with pytest.raises(RankError if rank else FileNotFoundError, match="absent"):
        svi.load("absent")
    with pytest.raises(RankError if rank else FileNotFoundError, match="absent"):
        run(svi, 2, shard(rank), checkpoint="absent/fit")
    assert svi.step_count == 2

    def interrupt_once_running():
        while svi.step_count == 2:
            threading.Event().wait(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        if rank:
            threading.Thread(target=interrupt_once_running).start()
        run(svi, 10**6, shard(rank))
    svi.step(shard(rank))
    return svi.step_count, parameters()


def test_exception_on_one_rank_stops_all_at_the_same_step(launch):
    same(launch(case_exceptions))


def level_model(data, hook=None):
    level = ppl.param("level", torch.tensor(0.0))
    if hook is not None:
        hook(level)
    with ppl.plate("rows", len(DATA), subsample=data):
        ppl.sample("reading", dist.Normal(level, 1.0), obs=data)


def case_paths(rank):
    hooks = {
        "eager": lambda level: math.exp(level.item()),
        "recompiles": lambda level: level * 2 if level > 1 else level,
        "replays": lambda level: level * 2 if torch.rand(()) > 0.7 else level,
    }
    found = []
    for name, hook in hooks.items():
        svi = make(level_model, no_guide, optim.SGD(lr=0.01), JitTrace_ELBO())
        result = run(svi, 20, shard(rank), hook if rank else None, compile="auto")
        assert result.compiled == (rank == 0 or name == "recompiles")
        found.append(ppl.param("level").item())
    for optimizer in (optim.LBFGS(), optim.Rprop(lr=0.1)):
        assert run(make(level_model, no_guide, optimizer), 60, shard(rank)).compiled
        found.append(ppl.param("level").item())
    return found


def test_ranks_stay_equal_whatever_path_each_takes(launch):
    mean = DATA.mean().item()
    expected = [mean * (1 - 0.88**20)] * 3 + [mean] * 2
    assert same(launch(case_paths)) == pytest.approx(expected, abs=1e-4)


def case_kinds_of_parameter(rank):
    def model():
        single = ppl.param("single", torch.zeros(2, 3).T)
        double = ppl.param("double", torch.zeros((), dtype=torch.float64))
        phase = ppl.param("phase", torch.zeros(2, dtype=torch.complex64))
        ppl.param("unused", torch.tensor(float(rank)))
        gain = single.sum() + double / 3 + (phase.real + 2 * phase.imag).sum()
        ppl.factor("gain", (1 + 2 * rank) * gain)

    make(model, no_guide, optim.SGD(lr=1.0, weight_decay=1.0)).step()
    found = parameters()

    def loss_and_grads(model, guide):
        ppl.param("w", torch.tensor(0.0)).mul(rank).backward()
        return 1.0, float(rank)

    ppl.clear_param_store()
    svi = SVI(model, no_guide, optim.SGD(lr=1.0), None, loss_and_grads, distributed=True)
    assert (svi.step(), parameters()) == ((1.0, 0.5), {"w": -0.5})

    shift = torch.zeros((), requires_grad=True)
    theirs = optim.ClippedAdam._constructor([shift])  # noqa: F841
    with pytest.raises(ValueError, match="optimizer outside SVI"):
        make(lambda: level_model(DATA - shift), no_guide).step()
    return found


def test_parameters_keep_their_dtypes(launch):
    expected = {"single": [[2.0] * 2] * 3, "double": 2 / 3, "phase": [2 + 4j] * 2, "unused": 0.0}
    assert same(launch(case_kinds_of_parameter)) == expected


def local_model(data, rows=None, total=None):
    with ppl.plate("rows", total or len(data), subsample=rows):
        z = ppl.sample("z", dist.Normal(0.0, 1.0))
        ppl.sample("x", dist.Normal(z, 1.0), obs=data)


def case_local_latents(rank):
    rows = torch.arange(6) + 6 * rank
    data = DATA[rows]

    def by_hand(data, rows, total):
        with ppl.plate("rows", total, subsample=rows):
            ppl.sample("z", dist.Normal(ppl.param("loc", torch.zeros(6)), 1.0))

    def looped(data, is_guide=False):
        for i in ppl.plate("rows", len(data)):
            loc = ppl.param("loc", torch.zeros(6))[i] if is_guide else 0.0
            side = ppl.sample(f"z{i}", dist.Bernoulli(logits=loc))
            if not is_guide:
                ppl.sample(f"x{i}", dist.Normal(side, 1.0), obs=data[i])

    for model, guide, args in [
        *((local_model, kind(local_model), ()) for kind in (AutoDelta, AutoMultivariateNormal)),
        (local_model, None, (torch.arange(6), 12)),
        (local_model, by_hand, (data, 12)),
        (looped, partial(looped, is_guide=True), ()),
    ]:
        with pytest.raises(ValueError, match=r"site 'z0?' is local to a shard.*Amortise"):
            make(model, guide).step(data, *args)
    with pytest.raises(RankError, match=r"'AutoNormal.locs.z'.*Amortise"):
        make(local_model).step(shard(rank))
    make(local_model).step(DATA)  # Ranks with the same data only average their noise.

    def outside_plate(data, rows):
        z = ppl.sample("z", dist.Normal(torch.zeros(12), 1.0).to_event(1))
        with ppl.plate("rows", 12, subsample=data):
            ppl.sample("x", dist.Normal(z[rows], 1.0), obs=data)

    with pytest.warns(UserWarning, match="'x'.*local to a shard.*Amortise"):
        make(outside_plate).step(data, torch.arange(6))
    make(outside_plate).step(data, rows)

    net = nn.Sequential(nn.Linear(1, 6), nn.ReLU(), nn.Linear(6, 1))

    def amortised(data, rows=None, total=None):
        with ppl.plate("rows", total or len(data), subsample=rows):
            ppl.sample("z", dist.Normal(ppl.module("net", net)(data[:, None])[:, 0], 0.7))

    make(local_model, amortised).step(data, data, 12)
    make(local_model, amortised).step(data)
    svi = make(local_model, AutoDelta(local_model), optim.SGD(lr=0.4))
    run(svi, 20, data, rows, 12)
    return ppl.param("AutoDelta.z").tolist()


def test_latents_of_a_shard_are_fitted_by_row_number_or_refused(launch):
    assert same(launch(case_local_latents)) == pytest.approx((DATA / 2).tolist(), abs=1e-4)


def case_objectives(rank):
    def mixture(data):
        locs = ppl.sample("locs", dist.Normal(torch.tensor([0.0, 3.0]), 1.0).to_event(1))
        with ppl.plate("rows", len(DATA), subsample=data):
            z = ppl.sample("z", dist.Bernoulli(0.5), infer={"enumerate": "parallel"}).long()
            ppl.sample("reading", dist.Normal(locs[z], 1.0), obs=data)

    found = []
    for distributed in (False, True):
        ppl.clear_param_store()
        guide = AutoDelta(mixture, ppl.infer.autoguide.init_to_mean)
        elbo = ppl.infer.TraceEnum_ELBO(kl_weight=lambda step: step / 10)
        svi = SVI(mixture, guide, optim.Adam(lr=0.1), elbo, distributed=distributed)
        losses = run(svi, 10, shard(rank) if distributed else DATA, compile=distributed).losses
        found.append((losses, guide.median()))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_enumerated_and_annealed_fit_equals_that_of_one_process(launch):
    launch(case_objectives)


def case_unscaled(rank):
    def model(data, batch_size):
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        with ppl.plate("rows", len(data), subsample_size=batch_size) as rows:
            ppl.sample("reading", dist.Normal(level, 1.0), obs=data[rows])

    def replicates(data):
        with ppl.plate("times", 6):
            level = ppl.sample("level", dist.Normal(0.0, 1.0))
            with poutine.scale(scale=2.0):
                ppl.sample("reading", dist.Normal(level, 1.0), obs=data)

    data = DATA.chunk(2)[rank]
    for batch_size in (None, 3):
        with pytest.warns(UserWarning, match="'reading'.*not scaled"):
            make(model).step(data, batch_size)
        make(model).step(DATA, batch_size)
    make(replicates).step(data)

    def sized(data):  # It is scaled up, and unequal shards must weigh as their rows do.
        level = ppl.param("level", torch.zeros(()))
        with ppl.plate("rows", len(DATA), subsample_size=len(data)):
            ppl.sample("reading", dist.Normal(level, 1.0), obs=data)

    make(sized, no_guide, optim.SGD(lr=1 / len(DATA))).step(shard(rank))
    torch.testing.assert_close(ppl.param("level"), DATA.mean())


def test_shard_that_is_not_scaled_up_is_reported(launch):
    launch(case_unscaled)


def case_epochs(rank):
    sys.stderr = log = open(f"log{rank}", "w+")  # noqa: SIM115
    svi = make(level_model, no_guide, optim.SGD(lr=0.01))
    batches = shard(rank).split(3)  # Rank 0 has 3, 3 and 2 rows; rank 1 has 3 and 1.
    result = svi.run_epochs(2, batches, compile=True, checkpoint=f"fit{rank}", skip_steps=1)
    log.seek(0)
    assert (Path(f"fit{rank}").exists(), "5/5" in log.read()) == (rank == 0,) * 2
    level = ppl.param("level").item()

    resumed = make(level_model, no_guide, optim.SGD(lr=0.01))  # Where rank 1 has no batch left.
    resumed.run_epochs(1, batches, progress_bar=False, skip_steps=2)
    assert ppl.param("level").item() == pytest.approx(0.12 * DATA[6:8].mean().item())
    with pytest.raises(RankError, match="rank 1 has no batch"):
        make(level_model, no_guide).run_epochs(1, [] if rank else batches, progress_bar=False)

    svi, seen = make(level_model, no_guide), []

    def collate(rows):
        seen.append(tuple(map(float, rows)))
        return torch.stack(rows)

    loader = DataLoader(DATA, 6, sampler=DistributedSampler(DATA), collate_fn=collate)
    for epochs in (2, 1):
        svi.run_epochs(epochs, loader, progress_bar=False, compile=False)
    assert len(set(seen)) == 3
    return level, len(result.losses), len(result.epoch_losses)


def test_epochs_of_unequal_length_equal_one_process_on_joined_batches(launch):
    level = 0.0
    for rows in ([[0, 1, 2, 8, 9, 10], [3, 4, 5, 11], [6, 7]] * 2)[1:]:
        level += 0.12 * (DATA[rows].mean().item() - level)
    assert same(launch(case_epochs)) == (pytest.approx(level, abs=1e-5), 5, 2)


def case_chains(rank):
    def draws(seed, data, **options):
        ppl.set_rng_seed(seed)
        mcmc = MCMC(NUTS(model), 40, 40, num_chains=3, disable_progbar=True, **options)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            mcmc.run(data)
        return mcmc.get_samples(group_by_chain=True)["level"]

    shared, alone = draws(rank, DATA, distributed=True), draws(0, DATA)
    assert torch.equal(shared, alone[1:2] if rank else alone)
    with pytest.raises(RankError, match="different posteriors"):
        draws(0, DATA + rank, distributed=True)


def test_chains_on_two_ranks_equal_those_of_one_process_and_need_the_same_data(launch):
    launch(case_chains)


def case_example(rank, name, *options):
    sys.argv = [name, *options]
    with open(f"out{rank}", "w+") as sys.stdout:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return Path(f"out{rank}").read_text()


def test_example_under_distributed_data_parallel(launch):
    first, second = launch(case_example, "data_parallel.py", "--rows=4000", "--epochs=6")
    assert float(re.search(r"offset: (\S+)", first)[1]) == pytest.approx(1.5, abs=0.1)
    assert second == ""


@pytest.mark.parametrize("size", [1, 2])
def test_example_streams_from_a_file(launch, size):
    options = ["--rows=30001", "--batch-size=100", "--epochs=2", *["--distributed"][: size - 1]]
    output = launch(case_example, "streaming.py", *options, size=size)[0]
    rows = [line.split() for line in output.splitlines() if line.startswith("beta")]
    assert "compiled" in output
    truth = torch.linspace(-1, 1, 8).tolist()
    assert [float(row[3]) for row in rows] == pytest.approx(truth, abs=0.08)


def test_distributed_needs_a_group_or_an_environment(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RuntimeError, match=r"lacks RANK.*torchrun"):
        make()


if __name__ == "a rank":
    be_a_rank(*globals()["JOB"])
