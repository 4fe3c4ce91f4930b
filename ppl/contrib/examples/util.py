"""Data sets and logs for example scripts. ``MNIST`` is torchvision's class of that name."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

from torch.utils.data import DataLoader

from ppl.common.optional import import_extra


def __getattr__(name: str) -> Any:
    if name != "MNIST":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_extra("torchvision", "vision").datasets.MNIST


def get_data_loader(
    dataset_name: str,
    data_dir: str,
    batch_size: int = 1,
    dataset_transforms: Sequence[Callable[..., Any]] | None = None,
    is_training_set: bool = True,
    shuffle: bool = True,
) -> DataLoader:
    """Batches of one of ``torchvision.datasets``, which is downloaded to ``data_dir`` if absent.

    Each image becomes a tensor, and then passes through ``dataset_transforms``.
    """
    vision = import_extra("torchvision", "vision")
    prepare = vision.transforms.Compose([vision.transforms.ToTensor(), *(dataset_transforms or ())])
    dataset = getattr(vision.datasets, dataset_name)
    images = dataset(root=data_dir, train=is_training_set, transform=prepare, download=True)
    return DataLoader(images, batch_size, shuffle)


def get_data_directory(filepath: str | None = None) -> str:
    """The folder ``.data`` beside ``filepath``, or in the working directory."""
    return str((Path.cwd() if filepath is None else Path(filepath).absolute().parent) / ".data")


def print_and_log(logger: TextIO | None, msg: object) -> None:
    """Prints ``msg``, and also writes it to the open file ``logger`` if there is one."""
    print(msg)
    if logger is not None:
        print(msg, file=logger, flush=True)
