"""Accuracy and time of ppl.fit on hard posteriors, beside NumPyro's NUTS with its defaults.

    python hard.py [--engines ppl ppl-svi numpyro] [--seed N] [POSTERIOR ...]

Each run has a fresh process, and its time includes compilation. NumPyro runs four chains of 1,000
warm-up steps and 1,000 draws. The error is the worst, over the entries in hard_reference.json, of a
mean's error in reference sds and an sd's relative error; 0.25 or less counts as a match.

That file has [flat index, mean, sd] for up to 12 entries of each site. They come from closed forms
(funnel, bimodal_widths, heavy_tails), from quadrature over the scales (sparse_groups_centered,
crossed_effects), or from long, reparameterised runs of NumPyro without a divergence.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import numpy as np

ENGINES = ("ppl", "ppl-svi", "numpyro")
REFERENCE = json.loads(Path(__file__).with_name("hard_reference.json").read_text())


def measure(engine: str, name: str, seed: int) -> str:
    os.environ["PPL_BACKEND"] = engine.partition("-")[0]
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
    import hard_models

    model, library, began = getattr(hard_models, name)(), hard_models.ppl, perf_counter()
    if engine == "numpyro":
        import jax

        sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
        mcmc = library.infer.MCMC(library.infer.NUTS(model), **sizes, progress_bar=False)
        mcmc.run(jax.random.key(seed))
        draws = jax.block_until_ready(mcmc.get_samples())
        note = f"{int(mcmc.get_extra_fields()['diverging'].sum())} diverged"
    else:
        method = "svi" if engine == "ppl-svi" else "auto"
        fit = library.fit(model, method=method, seed=seed, progress_bar=False)
        draws = fit.sample(4000)
        note = f"{fit.method}, {'trusted' if fit.diagnose().trustworthy else 'flagged'}"
    seconds, errors = perf_counter() - began, []
    for site, entries in REFERENCE[name].items():
        values = np.asarray(draws[site]).reshape(len(draws[site]), -1)
        for index, mean, sd in entries:
            errors += [(values[:, index].mean() - mean) / sd, values[:, index].std() / sd - 1]
    return f"{np.abs(errors).max():.2f} in {seconds:.1f} s ({note})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(REFERENCE), metavar="POSTERIOR")
    parser.add_argument("--engines", nargs="+", default=["ppl", "numpyro"], choices=ENGINES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(measure(options.child, options.names[0], options.seed))
        return
    print(f"{'error':24}" + "".join(f"{engine:36}" for engine in options.engines))
    for name in options.names:
        command = [sys.executable, __file__, name, "--seed", str(options.seed), "--child"]
        cells = (subprocess.check_output([*command, x], text=True) for x in options.engines)
        print(f"{name:24}" + "".join(f"{cell.strip():36}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
