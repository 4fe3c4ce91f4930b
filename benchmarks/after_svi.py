"""NUTS and prediction on the structured models, in ppl and NumPyro, each in a fresh process.

    python after_svi.py [--tasks gradient predict log_likelihood] [WORKLOAD ...]

"gradient" is the time per gradient of one compiled chain of NUTS, sampler included, over 60 steps
of at most 31 gradients. The other two are one call for 1,000 draws from the unfitted guide,
compilation included, and the memory that it adds to the process's peak over the result's size.
"""

import argparse
import json
import resource
import subprocess
import sys
import warnings
from time import perf_counter

PREDICTED = ("garch", "varying_slopes", "irt")
TASKS = {"gradient": (*PREDICTED, "gp"), "predict": PREDICTED, "log_likelihood": PREDICTED}
DRAWS, STEPS, DEPTH = 1000, 60, 5


def ppl_gradient(name: str) -> float:
    from structured import WORKLOADS

    from ppl.infer import MCMC, NUTS
    from ppl.infer.mcmc.threads import SideBySide

    job, times, advance = WORKLOADS[name](), [], SideBySide.advance

    def timed_after_warmup(self, until, show):
        advance(self, STEPS, show)
        began = perf_counter()
        advance(self, until, show)
        times.append(perf_counter() - began)

    SideBySide.advance = timed_after_warmup
    mcmc = MCMC(NUTS(job.model, max_tree_depth=DEPTH), STEPS, disable_progbar=True)
    with warnings.catch_warnings(action="ignore"):
        mcmc.run(*job.args)
    return times[0] / int(mcmc.get_sample_stats()["n_steps"].sum())


def numpyro_gradient(name: str) -> float:
    import jax
    import numpyro
    from structured_numpyro import WORKLOADS

    model, _, _, args = WORKLOADS[name]()
    kernel = numpyro.infer.NUTS(model, max_tree_depth=DEPTH)
    state = kernel.init(jax.random.key(0), STEPS, model_args=args, model_kwargs={})

    @jax.jit
    def loop(state, steps):
        def step(_, carry):
            state = kernel.sample(carry[0], args, {})
            return state, carry[1] + state.num_steps

        return jax.lax.fori_loop(0, steps, step, (state, 0))

    state, _ = jax.block_until_ready(loop(loop(state, STEPS)[0], 1))
    began = perf_counter()
    gradients = int(loop(state, STEPS)[1])
    return (perf_counter() - began) / gradients


def ppl_call(task: str, name: str):
    from structured import WORKLOADS

    from ppl.infer import Predictive, log_likelihood

    job = WORKLOADS[name]()
    sites = list(job.guide(*job.args))
    draws = Predictive(job.guide, num_samples=DRAWS, return_sites=sites, parallel=True)(*job.args)
    if task == "predict":
        return lambda: Predictive(job.model, draws)(*job.args, predict=True)["y"].numpy()
    return lambda: log_likelihood(job.model, draws, *job.args)["y"].numpy()


def numpyro_call(task: str, name: str):
    import jax
    import numpyro
    from numpyro.infer import SVI, Predictive, log_likelihood
    from structured_numpyro import WORKLOADS

    (model, guide, elbo, args), key = WORKLOADS[name](), jax.random.key(0)
    svi = SVI(model, guide, numpyro.optim.Adam(1e-3), elbo)
    params = svi.get_params(jax.jit(svi.init)(key, *args))
    draws = jax.block_until_ready(guide.sample_posterior(key, params, sample_shape=(DRAWS,)))
    if task == "predict":
        return lambda: Predictive(model, draws)(key, *args, predict=True)["y"].block_until_ready()
    return lambda: log_likelihood(model, draws, *args)["y"].block_until_ready()


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(engine: str, task: str, name: str) -> list[float]:
    if task == "gradient":
        return [(ppl_gradient if engine == "ppl" else numpyro_gradient)(name)]
    call = (ppl_call if engine == "ppl" else numpyro_call)(task, name)
    before, began = peak_bytes(), perf_counter()
    size = call().nbytes
    return [perf_counter() - began, (peak_bytes() - before) / 1e6, size / 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(*options.child, options.names[0])))
        return
    print(f"{'ms':32}{'ppl':>10}{'NumPyro':>10}{'ratio':>7}   MB added by ppl, and of the result")
    for task in options.tasks:
        for name in options.names or TASKS[task]:
            (ours, *memory), (theirs, *_) = (
                json.loads(
                    subprocess.check_output([sys.executable, __file__, name, "--child", x, task])
                )
                for x in ("ppl", "numpyro")
            )
            times = f"{ours * 1e3:10.3f}{theirs * 1e3:10.3f}{theirs / ours:7.1f}"
            print(f"{task:16}{name:16}{times}", *(f"{x:8.0f}" for x in memory), flush=True)


if __name__ == "__main__":
    main()
