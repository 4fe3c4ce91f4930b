"""Time ppl.fit against 10,000 SVI steps of NumPyro on a model like the radon one.

    python fit.py [--rounds 3]

The data are simulated: 919 homes in 85 counties of very unequal size. Each engine runs in a fresh
process, and its time includes compilation but not the import of its top-level package. NumPyro
uses AutoNormal and Adam in one compiled loop. The table shows the best round.
"""

import argparse
import json
import subprocess
import sys
from time import perf_counter

import numpy as np

COUNTIES, HOMES = 85, 919


def simulate() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    county = random.choice(COUNTIES, HOMES, p=random.dirichlet(np.full(COUNTIES, 0.8)))
    floor = random.random(HOMES) < 0.17
    log_radon = random.normal(random.normal(1.5, 0.32, COUNTIES)[county] - 0.66 * floor, 0.73)
    return county, floor.astype(np.float32), log_radon.astype(np.float32)


def radon_model(library, dist):
    def model(county, floor, log_radon):
        mean = library.sample("mean", dist.Normal(0.0, 10.0))
        spread = library.sample("spread", dist.HalfNormal(1.0))
        slope = library.sample("slope", dist.Normal(0.0, 10.0))
        noise = library.sample("noise", dist.HalfNormal(1.0))
        with library.plate("counties", COUNTIES):
            level = library.sample("level", dist.Normal(mean, spread))
        with library.plate("homes", HOMES):
            trend = level[county] + slope * floor
            library.sample("log_radon", dist.Normal(trend, noise), obs=log_radon)

    return model


def run_ppl() -> dict[str, float]:
    import torch

    import ppl

    model, data = radon_model(ppl, ppl.distributions), [torch.tensor(x) for x in simulate()]
    began = perf_counter()
    fit = ppl.fit(model, *data, seed=0, progress_bar=False)
    seconds = perf_counter() - began
    return {"seconds": seconds, "steps": len(fit.losses), "sd": fit.summary()["spread"]["sd"]}


def run_numpyro() -> dict[str, float]:
    import jax
    import numpyro
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    model = radon_model(numpyro, numpyro.distributions)
    data, key = [jax.numpy.asarray(x) for x in simulate()], jax.random.key(0)
    began = perf_counter()
    guide = autoguide.AutoNormal(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    params = jax.block_until_ready(svi.run(key, 10_000, *data, progress_bar=False).params)
    seconds = perf_counter() - began
    spread = guide.sample_posterior(key, params, sample_shape=(4000,))["spread"]
    return {"seconds": seconds, "steps": 10_000, "sd": float(spread.std())}


ENGINES = {"ppl": run_ppl, "numpyro": run_numpyro}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engine", choices=ENGINES, help="run this one here, and print JSON")
    options = parser.parse_args()
    if options.engine:
        print(json.dumps(ENGINES[options.engine]()))
        return
    print(f"{'':10}{'seconds':>8}{'steps':>8}{'sd of spread':>14}")
    best = {}
    for engine in ENGINES:
        command = [sys.executable, __file__, "--engine", engine]
        rounds = [json.loads(subprocess.check_output(command)) for _ in range(options.rounds)]
        best[engine] = row = min(rounds, key=lambda result: result["seconds"])
        print(f"{engine:10}{row['seconds']:8.2f}{row['steps']:8}{row['sd']:14.3f}")
    print(f"ppl / NumPyro: {best['ppl']['seconds'] / best['numpyro']['seconds']:.2f}")


if __name__ == "__main__":
    main()
