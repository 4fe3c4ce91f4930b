"""Time SVI steps on a GPU: eager, as a graph that torch compiles, and in NumPyro.

    python gpu.py [--device cuda] [WORKLOAD ...]

NumPyro runs wherever JAX puts it, so install JAX's build for the same device.
"""

import argparse
import os

from compare import measure_in_child

WORKLOADS = {
    **dict.fromkeys(("vae", "large_regression"), "workloads"),
    **dict.fromkeys(("conv_vae", "counts", "bnn", "irt"), "structured"),
}
ENGINES = ("ppl-eager", "ppl-graph", "numpyro")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    os.environ["PPL_DEVICE"] = options.device
    print(f"{'step in µs (first in s)':24}" + "".join(f"{engine:>20}" for engine in ENGINES))
    for name in options.names:
        row = (measure_in_child(engine, WORKLOADS[name], name) for engine in ENGINES)
        cells = (f"{r['step'] * 1e6:,.0f} ({r['first']:.1f})" if r else "failed" for r in row)
        print(f"{name:24}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
