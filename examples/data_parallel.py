"""The ELBO as a torch module, trained in a plain torch loop under DistributedDataParallel.

    torchrun --nproc-per-node 2 examples/data_parallel.py

Each synthetic row has a hidden cause, which an encoder infers, and all rows share an offset.
"""

import argparse

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ppl
import ppl.distributions as dist
from ppl.infer import Trace_ELBO, ranks
from ppl.nn import PyroModule, PyroParam

LOADINGS = torch.tensor([1.0, -0.5, 2.0])
OFFSET, NOISE = 1.5, 0.5


class Model(PyroModule):
    def forward(self, x: torch.Tensor, total: int) -> None:
        offset = ppl.sample("offset", dist.Normal(0.0, 10.0))
        with ppl.plate("rows", total, subsample=x):
            cause = ppl.sample("cause", dist.Normal(0.0, 1.0))
            mean = offset + cause[:, None] * LOADINGS
            ppl.sample("x", dist.Normal(mean, NOISE).to_event(1), obs=x)


class Guide(PyroModule):
    """Amortised: no parameter belongs to a row, so averaging gradients over shards is right."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = PyroModule[nn.Linear](len(LOADINGS), 1)
        self.cause_scale = PyroParam(torch.tensor(0.5), dist.constraints.positive)
        self.offset_loc = PyroParam(torch.tensor(0.0))
        self.offset_scale = PyroParam(torch.tensor(0.1), dist.constraints.positive)

    def forward(self, x: torch.Tensor, total: int) -> None:
        offset = ppl.sample("offset", dist.Normal(self.offset_loc, self.offset_scale))
        with ppl.plate("rows", total, subsample=x):
            ppl.sample("cause", dist.Normal(self.encoder(x - offset)[:, 0], self.cause_scale))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--batch-size", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    ranks.join()  # Or torch.distributed.init_process_group.
    ppl.set_rng_seed(options.seed)
    x = OFFSET + torch.randn(options.rows, 1) * LOADINGS + NOISE * torch.randn(options.rows, 3)
    data = TensorDataset(x)
    sampler = DistributedSampler(data, seed=options.seed)
    loader = DataLoader(data, options.batch_size, sampler=sampler)

    guide = Guide()
    loss_module = Trace_ELBO()(Model(), guide)
    loss_module(x[:2], len(x))  # Creates any lazy parameters, which the wrapper must find.
    parallel = DistributedDataParallel(loss_module)  # Broadcasts rank 0's values.
    ppl.set_rng_seed(options.seed + 1 + ranks.rank())  # So that the ranks' noise is independent.
    optimizer = torch.optim.Adam(parallel.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * len(loader))
    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        total = 0.0
        for (batch,) in loader:
            optimizer.zero_grad()
            loss = parallel(batch, len(x))
            loss.backward()  # Averages the gradients.
            optimizer.step()
            schedule.step()
            total += loss.item()
        if ranks.rank() == 0:
            print(f"epoch {epoch + 1}: loss {total / len(loader) / len(x):.4f} a row")
    if ranks.rank() == 0:
        print(f"offset: {guide.offset_loc.item():.3f} (truth {OFFSET})")


if __name__ == "__main__":
    main()
