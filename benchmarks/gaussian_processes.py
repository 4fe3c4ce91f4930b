"""The workloads of contrib.gp, for compare.py --suite gaussian_processes --engines ppl pyro."""

import importlib

import torch
from workloads import BACKEND, Job

gp = importlib.import_module(f"{BACKEND}.contrib.gp")


def curve(rows):
    x = torch.linspace(0, 10, rows)
    return x, x.sin() + 0.2 * torch.randn(rows)


def job(process):
    return Job(process.model, process.guide, (), "TraceMeanField_ELBO")


def exact():
    """Exact regression on 100 points."""
    return job(gp.models.GPRegression(*curve(100), gp.kernels.RBF(1)))


def sparse():
    """Sparse regression on 2,000 points, with 20 inducing ones."""
    inducing = torch.linspace(0, 10, 20)
    return job(gp.models.SparseGPRegression(*curve(2000), gp.kernels.Matern32(1), inducing))


def classifier():
    """A sparse variational classifier on 500 points, with 20 inducing ones."""
    (x, y), inducing = curve(500), torch.linspace(0, 10, 20)
    parts = gp.kernels.Matern52(1), inducing, gp.likelihoods.Binary()
    return job(gp.models.VariationalSparseGP(x, (y > 0).float(), *parts, whiten=True))


WORKLOADS = {make.__name__: make for make in (exact, sparse, classifier)}
