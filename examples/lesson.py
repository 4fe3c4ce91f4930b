"""What the lessons share: their command line, saving the picture, and the closing check."""

import argparse
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import ppl


def start(description: str | None) -> Path:
    """Reads the command line, sets the seed, and returns the file for the picture."""
    parser = argparse.ArgumentParser(description=(description or "").partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0, help="seeds every draw (default: 0)")
    parser.add_argument(
        "--picture",
        type=Path,
        default=Path(sys.argv[0]).with_suffix(".png").name,
        help="where to save the picture (default: %(default)s)",
    )
    options = parser.parse_args()
    ppl.set_rng_seed(options.seed)
    torch.set_printoptions(precision=3, sci_mode=False, linewidth=100)
    plt.rcParams.update(
        {
            "axes.spines.right": False,
            "axes.spines.top": False,
            "figure.constrained_layout.use": True,
            "figure.figsize": (9, 3.4),
        }
    )
    return options.picture


def check(label: str, found: object, expected: object, tolerance: float) -> None:
    """Prints how far ``found`` is from ``expected``, and stops the lesson if that is too far."""
    found, expected = (torch.as_tensor(x).detach().double() for x in (found, expected))
    gap = (found - expected).abs().max().item()
    both = f"{found.item():.4g} against {expected.item():.4g}, " if found.numel() == 1 else ""
    report = f"{label}: {both}off by {gap:.2g} (allowed: {tolerance:.2g})"
    if not gap <= tolerance:
        raise SystemExit(f"FAILED  {report}")
    print(f"ok  {report}")
