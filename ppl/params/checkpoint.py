"""The checkpoint file: named tensors and a JSON record in one versioned safetensors file."""

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

FORMAT = "ppl-checkpoint"
VERSION = 1

_PICKLE_PREFIXES = (b"PK\x03\x04", b"\x80\x02\x8a\n")  # torch.save's zip and legacy containers.


def write_checkpoint(
    path: str | os.PathLike[str], tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]
) -> None:
    """Writes ``tensors`` and the JSON-serialisable ``metadata`` to ``path``.

    Whatever happens to the process, ``path`` holds either its previous contents or the new ones.
    """
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }  # Safetensors refuses views and tensors that share memory.
    _check_dtypes(os.fspath(path), copies)
    record = json.dumps(metadata)
    header = {
        "format": FORMAT,
        "version": str(VERSION),
        "record": record,
        "crc32": _checksum(copies, record),
        "layout": _layout_checksum(copies),
    }
    _replace_file(Path(path), safetensors.torch.save(copies, header))


def read_checkpoint(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the tensors (on the CPU) and the metadata that :func:`write_checkpoint` stored.

    :raises ValueError: if the file is truncated, damaged, foreign or of a newer format.
    """
    path = os.fspath(path)
    with open(path, "rb") as stream:
        start = stream.read(9)
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            _check_header(path, header)
            names = file.keys()
            # Cloned, so that nothing keeps the file mapped when it is next replaced.
            tensors = {name: file.get_tensor(name).clone() for name in names}
    # Torch is the one to refuse a shape that is absurd but has no elements.
    except (safetensors.SafetensorError, RuntimeError, TypeError, OverflowError) as error:
        raise ValueError(f"Cannot load {path!r}: {_why_unreadable(start)}") from error
    is_intact = header.get("crc32") == _checksum(tensors, header.get("record", ""))
    if not is_intact or header.get("layout") not in (None, _layout_checksum(tensors)):
        raise ValueError(
            f"Cannot load {path!r}: it is damaged (its checksum does not match its contents). "
            "Copy it again, or use an earlier checkpoint."
        )
    return tensors, json.loads(header["record"])


def _check_dtypes(path: str, tensors: Mapping[str, Tensor]) -> None:
    for dtype, name in {tensor.dtype: name for name, tensor in tensors.items()}.items():
        try:
            safetensors.torch.save({name: torch.empty(1, dtype=dtype, device="cpu")})
        except (KeyError, safetensors.SafetensorError):
            raise ValueError(
                f"Cannot save {path!r}: {name!r} has dtype {dtype}, which the safetensors format "
                "lacks. Declare it with another dtype, or a complex number as two real ones "
                "(see torch.view_as_complex)."
            ) from None


def _check_header(path: str, header: Mapping[str, str]) -> None:
    version = header.get("version", "")
    if header.get("format") != FORMAT or not version.isdecimal() or int(version) < 1:
        raise ValueError(
            f"Cannot load {path!r}: it is a safetensors file, but not a ppl checkpoint. "
            "Read it with safetensors.torch.load_file()."
        )
    if int(version) > VERSION:
        raise ValueError(
            f"Cannot load {path!r}: it has the newer format version {version}, and this release "
            f"of ppl reads versions up to {VERSION}. Upgrade ppl."
        )


def _why_unreadable(start: bytes) -> str:
    if start[8:] == b"{" or len(start) <= 8:
        return "it is truncated or damaged. Copy it again, or use an earlier checkpoint."
    if start.startswith(_PICKLE_PREFIXES):
        return (
            "it is not a ppl checkpoint but looks like a file from torch.save() or Pyro, and ppl "
            "never unpickles code. ppl.get_param_store().load() reads Pyro's parameters; read "
            "anything else with torch.load(), if you trust it."
        )
    return "it is not a ppl checkpoint. Pass a file that one of ppl's save() methods wrote."


def _checksum(tensors: Mapping[str, Tensor], record: str) -> str:
    crc = zlib.crc32(record.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _layout_checksum(tensors: Mapping[str, Tensor]) -> str:
    layout = [[name, str(x.dtype), list(x.shape)] for name, x in sorted(tensors.items())]
    return f"{zlib.crc32(json.dumps(layout).encode()):08x}"


def _replace_file(path: Path, contents: bytes) -> None:
    path = path.resolve()  # Writes through a symbolic link, as open() would.
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {str(path)!r}: its directory does not exist.")
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot save {str(path)!r}: it exists and is not a regular file.")
    partial = path.with_name(f".{path.name[:64]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "xb") as stream:
            if path.exists():
                shutil.copymode(path, partial)
            stream.write(contents)
            stream.flush()
            os.fsync(stream.fileno())  # Or a power cut could rename a file with no contents.
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
