"""A logistic regression on ten million rows, streamed from a memory-mapped file that it generates.

    python examples/streaming.py
    torchrun --nproc-per-node 2 examples/streaming.py --distributed

The data are synthetic, so the posterior can be set beside the coefficients that made them.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import ppl
import ppl.distributions as dist
from ppl.infer import SVI, Trace_ELBO, ranks
from ppl.infer.autoguide import AutoNormal
from ppl.optim import ClippedAdam

TRUTH = np.linspace(-1.0, 1.0, 8, dtype=np.float32)
ROW = np.dtype([("x", np.float32, len(TRUTH)), ("y", np.float32)])
CHUNK = 100_000


def generate(path: Path, rows: int, rng: np.random.Generator) -> None:
    """Writes the file a chunk at a time."""
    with path.open("wb") as file:
        for start in range(0, rows, CHUNK):
            chunk = np.empty(min(CHUNK, rows - start), ROW)
            chunk["x"] = rng.standard_normal(chunk["x"].shape, np.float32)
            chunk["y"] = rng.logistic(size=len(chunk)) < chunk["x"] @ TRUTH
            chunk.tofile(file)


class Blocks(Dataset):
    """Each item is a batch of neighbouring rows, which a disk reads far faster than scattered ones.

    That suits a file whose rows are in random order.
    """

    def __init__(self, path: Path, batch_size: int) -> None:
        self.path, self.batch_size = path, batch_size
        self.rows = path.stat().st_size // ROW.itemsize

    def __len__(self) -> int:
        return -(-self.rows // self.batch_size)

    def __getitem__(self, block: int) -> tuple[torch.Tensor, torch.Tensor]:
        # A map that stayed open would count every page that was read as the process's memory.
        start = block * self.batch_size
        count = min(self.batch_size, self.rows - start)
        rows = np.memmap(self.path, ROW, "r", start * ROW.itemsize, (count,))
        return torch.from_numpy(np.array(rows["x"])), torch.from_numpy(np.array(rows["y"]))


def model(x: torch.Tensor, y: torch.Tensor, total: int) -> None:
    beta = ppl.sample("beta", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    with ppl.plate("rows", total, subsample=y):  # Scales the batch up to all rows of all ranks.
        ppl.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="where to put the temporary file, 36 bytes a row")
    parser.add_argument("--distributed", action="store_true", help="one shard for each rank")
    options = parser.parse_args()
    if min(options.rows, options.batch_size, options.epochs) < 1:
        parser.error("--rows, --batch-size and --epochs must be positive")
    ppl.set_rng_seed(options.seed)
    rank, size = (ranks.rank(), ranks.size()) if options.distributed else (0, 1)

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path, rng = Path(folder) / "rows.bin", np.random.default_rng([options.seed, rank])
        generate(path, len(range(rank, options.rows, size)), rng)
        loader = DataLoader(Blocks(path, options.batch_size), batch_size=None, shuffle=True)
        # The rate falls a thousandfold, as the posterior is narrow. It must be equal on all ranks.
        steps = max(options.epochs * options.rows / (options.batch_size * size), 1)
        optimizer = ClippedAdam(lr=0.05, lrd=0.001 ** (1 / steps), clip_norm=float("inf"))
        guide = AutoNormal(model, init_scale=2 / options.rows**0.5)
        svi = SVI(model, guide, optimizer, Trace_ELBO(), distributed=options.distributed)
        result = svi.run_epochs(options.epochs, loader, total=options.rows)

    if rank == 0:
        how = "compiled" if result.compiled else f"eagerly ({result.reason})"
        print(f"\n{len(result.losses):,} steps over {options.rows:,} rows, {how}\n")
        print(f"{'':10}{'truth':>9}{'5%':>9}{'median':>9}{'95%':>9}")
        for i, cells in enumerate(guide.quantiles([0.05, 0.5, 0.95])["beta"].T):
            print(f"{f'beta[{i}]':10}" + "".join(f"{cell:9.4f}" for cell in (TRUTH[i], *cells)))


if __name__ == "__main__":
    main()
