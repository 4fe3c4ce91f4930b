"""Compare NUTS in ppl, NumPyro and nutpie, each run in a fresh process.

    python mcmc.py [--engines ppl numpyro ...] [--seeds N] [--nutpie-python PATH] [WORKLOAD ...]

A run is two parallel chains of 1,000 warm-up steps and 2,000 draws, with each engine's
defaults. Its time includes compilation but no imports, and its ESS is the smallest bulk ESS of
any latent entry. Time per gradient is that of a second, long run less that of a short one, for
one chain; NumPyro's is that of its compiled loop. Each figure is the median over the seeds.
nutpie runs a PyMC twin of hierarchical, if nutpie and pymc can be imported.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy as np

NAMES = ("simple_regression", "robust_regression", "hierarchical")
CHAINS, WARMUP, DRAWS = 2, 1000, 2000
LONG = 20_000

# Each returns draws of shape (chains, draws, ...) by site, and the gradients that they took.
Sampler = Callable[[int, int], tuple[dict[str, np.ndarray], int]]


def ppl_engine(name: str, seed: int) -> Sampler:
    from workloads import WORKLOADS

    import ppl
    from ppl.infer.mcmc import MCMC, NUTS, ConvergenceWarning

    job = WORKLOADS[name]()
    warnings.simplefilter("ignore", ConvergenceWarning)

    def sample(chains: int, draws: int):
        ppl.set_rng_seed(seed)
        mcmc = MCMC(NUTS(job.model), draws, WARMUP, num_chains=chains, disable_progbar=True)
        mcmc.run(*job.args)
        samples = {site: x.numpy() for site, x in mcmc.get_samples(group_by_chain=True).items()}
        return samples, int(mcmc.get_sample_stats()["n_steps"].sum())

    return sample


def numpyro_engine(name: str, seed: int) -> Sampler:
    import numpyro

    numpyro.set_host_device_count(CHAINS)
    import jax
    from workloads_numpyro import WORKLOADS

    model, _, _, args = WORKLOADS[name]()

    def sample(chains: int, draws: int):
        sizes = {"num_warmup": WARMUP, "num_samples": draws, "num_chains": chains}
        mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), **sizes, progress_bar=False)
        mcmc.run(jax.random.key(seed), *args, extra_fields=("num_steps",))
        samples = {site: np.asarray(x) for site, x in mcmc.get_samples(True).items()}
        return samples, int(mcmc.get_extra_fields()["num_steps"].sum())

    return sample


def numpyro_gradient_seconds(name: str, seed: int) -> float:
    """NumPyro compiles each new length, so its loop is timed by itself, once compiled."""
    import jax
    import numpyro
    from workloads_numpyro import WORKLOADS

    model, _, _, args = WORKLOADS[name]()
    kernel = numpyro.infer.NUTS(model)
    state = kernel.init(jax.random.key(seed), WARMUP, model_args=args, model_kwargs={})

    @jax.jit
    def loop(state, draws):
        def step(_, carry):
            state = kernel.sample(carry[0], args, {})
            return state, carry[1] + state.num_steps

        return jax.lax.fori_loop(0, draws, step, (state, 0))

    state, _ = jax.block_until_ready(loop(state, WARMUP))
    state, _ = jax.block_until_ready(loop(state, 1))
    began = perf_counter()
    gradients = int(loop(state, DRAWS)[1])
    return (perf_counter() - began) / gradients


def nutpie_engine(name: str, seed: int) -> Sampler:
    import nutpie
    import pymc as pm
    import synthetic

    group, x, y = synthetic.grouped(919, 85)
    compiled = None

    def sample(chains: int, draws: int):
        nonlocal compiled
        if compiled is None:
            with pm.Model() as model:
                mean, slope = pm.Normal("mean", 0, 10), pm.Normal("slope", 0, 10)
                spread, noise = pm.HalfNormal("spread", 1), pm.HalfNormal("noise", 1)
                level = pm.Normal("level", mean, spread, shape=85)
                pm.Normal("y", level[group] + slope * x, noise, observed=y)
            compiled = nutpie.compile_pymc_model(model)
        sizes = {"draws": draws, "tune": WARMUP, "chains": chains}
        trace = nutpie.sample(compiled, **sizes, seed=seed + 1, progress_bar=False)
        sites = ("mean", "slope", "spread", "noise", "level")
        return {s: trace.posterior[s].values for s in sites}, int(trace.sample_stats.n_steps.sum())

    return sample


ENGINES = {"ppl": ppl_engine, "numpyro": numpyro_engine, "nutpie": nutpie_engine}


def timed(sample: Sampler, chains: int, draws: int) -> tuple[float, dict[str, np.ndarray], int]:
    began = perf_counter()
    samples, gradients = sample(chains, draws)
    return perf_counter() - began, samples, gradients


def measure(engine: str, name: str, seed: int, path: str) -> dict[str, float]:
    sample = ENGINES[engine](name, seed)
    seconds, samples, _ = timed(sample, CHAINS, DRAWS)
    np.save(path, np.concatenate([x.reshape(CHAINS, DRAWS, -1) for x in samples.values()], -1))
    if engine == "numpyro":
        return {"seconds": seconds, "gradient": numpyro_gradient_seconds(name, seed)}
    if engine == "ppl":  # Like the others' figure, this one is to leave diagnostics out.
        from ppl.infer import MCMC

        MCMC._warn = lambda self, run: None
    (short, _, few), (long, _, many) = timed(sample, 1, DRAWS), timed(sample, 1, LONG)
    return {"seconds": seconds, "gradient": (long - short) / (many - few)}


def measure_in_child(python: str, engine: str, name: str, seed: int) -> dict[str, float] | None:
    import torch

    from ppl.ops.stats import bulk_ess

    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "draws.npy")
        command = [python, __file__, name, "--child", engine, str(seed), path]
        # PyMC would otherwise find the compiled model of an earlier run.
        environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={folder}"}
        child = subprocess.run(command, capture_output=True, text=True, env=environment)
        if child.returncode:
            print(f"{engine} failed on {name}: {child.stderr.strip()[-300:]}", file=sys.stderr)
            return None
        ess = float(bulk_ess(torch.from_numpy(np.load(path))).min())
    figures = json.loads(child.stdout.splitlines()[-1])
    return figures | {"ess": ess, "rate": ess / figures["seconds"]}


def has_nutpie(python: str) -> bool:
    return not subprocess.run([python, "-c", "import nutpie, pymc"], capture_output=True).returncode


def print_ratios(table: dict[str, dict[str, dict[str, float]]]) -> None:
    ratios = {
        name: (
            row["ppl"]["rate"] / row["numpyro"]["rate"],
            row["numpyro"]["gradient"] / row["ppl"]["gradient"],
        )
        for name, row in table.items()
        if {"ppl", "numpyro"} <= row.keys()
    }
    if ratios:
        columns = zip(*ratios.values(), strict=True)
        ratios["geometric mean"] = tuple(abs(math.prod(x)) ** (1 / len(x)) for x in columns)
        print(f"\n{'ppl over NumPyro':30}{'ESS/s':>10}{'gradients/s':>14}")
    for name, (rate, gradient) in ratios.items():
        print(f"{name:30}{rate:10.1f}{gradient:14.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES, metavar="WORKLOAD")
    parser.add_argument("--engines", nargs="+", default=list(ENGINES), choices=ENGINES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--nutpie-python", default=sys.executable, help="one that has nutpie")
    parser.add_argument("--json", help="also write the figures, in seconds, to this file")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        engine, seed, path = options.child
        print(json.dumps(measure(engine, options.names[0], int(seed), path)))
        return

    print(f"{'':30}{'seconds':>10}{'ESS':>10}{'ESS/s':>10}{'µs/gradient':>14}")
    table: dict[str, dict[str, dict[str, float]]] = {name: {} for name in options.names}
    for name, engine in ((name, engine) for name in table for engine in options.engines):
        python = options.nutpie_python if engine == "nutpie" else sys.executable
        if engine == "nutpie" and name != "hierarchical":
            continue
        if engine == "nutpie" and not has_nutpie(python):
            print(f"{name:20}{engine:10}  not installed: see --nutpie-python")
            continue
        runs = [measure_in_child(python, engine, name, seed) for seed in range(options.seeds)]
        if all(runs):
            x = table[name][engine] = {k: statistics.median(r[k] for r in runs) for k in runs[0]}
            cells = f"{x['seconds']:10.2f}{x['ess']:10.0f}{x['rate']:10.0f}"
            print(f"{name:20}{engine:10}{cells}{x['gradient'] * 1e6:14.2f}", flush=True)
    print_ratios(table)
    if options.json:
        Path(options.json).write_text(json.dumps(table, indent=1))


if __name__ == "__main__":
    main()
