import json
import os
import signal
import subprocess
import sys

import pytest
import safetensors
import safetensors.torch
import torch

from ppl.params.checkpoint import VERSION, read_checkpoint, write_checkpoint


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "fit.safetensors"
    write_checkpoint(path, {"x": torch.arange(6.0)}, {"step": 3})
    return path


def test_round_trip_of_awkward_tensors(path):
    base = torch.arange(6.0, requires_grad=True)
    tensors = {
        "base": base,
        "same": base,
        "transposed": base.view(2, 3).T,
        "expanded": torch.tensor(2).expand(3),
        "scalar": torch.tensor(float("inf"), dtype=torch.float64),
        "empty": torch.zeros(0, 2),
        "net$$$0.mask": torch.tensor([True, False]),
        "brain": torch.ones(2, dtype=torch.bfloat16),
    }
    write_checkpoint(path, tensors, {"names": ["é", None], "rate": 0.1})
    loaded, metadata = read_checkpoint(path)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert metadata == {"names": ["é", None], "rate": 0.1}
    assert os.listdir(path.parent) == [path.name]


def test_every_truncation_is_reported(path):
    contents = path.read_bytes()
    for length in range(len(contents)):
        path.write_bytes(contents[:length])
        with pytest.raises(ValueError, match=r"fit\.safetensors.*truncated"):
            read_checkpoint(path)


def test_changed_byte_is_reported(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ValueError, match="damaged"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save({"x": 1}, path), "torch.save"),
        (lambda path: path.write_text("county,radon\n1,2.2\n"), "not a ppl checkpoint"),
        (lambda path: safetensors.torch.save_file({"x": torch.ones(1)}, path), "not a ppl"),
    ],
)
def test_foreign_file_is_reported(path, write, message):
    write(path)
    with pytest.raises(ValueError, match=message):
        read_checkpoint(path)


def test_newer_file_is_reported(path):
    header = {"format": "ppl-checkpoint", "version": str(VERSION + 1)}
    safetensors.torch.save_file({}, path, header)
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        read_checkpoint(path)


def test_bad_destinations_are_reported(tmp_path):
    with pytest.raises(FileNotFoundError, match="directory"):
        write_checkpoint(tmp_path / "absent" / "fit", {}, {})
    with pytest.raises(ValueError, match="regular file"):
        write_checkpoint(tmp_path, {}, {})


def test_failed_save_keeps_the_previous_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_checkpoint(path, {}, {"step": 4})
    assert read_checkpoint(path)[1] == {"step": 3}
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_killed_save_keeps_the_previous_file(path):
    script = (
        "import os, signal, sys\n"
        "from ppl.params.checkpoint import write_checkpoint\n"
        "os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)\n"
        "write_checkpoint(sys.argv[1], {}, {'step': 4})\n"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert read_checkpoint(path)[1] == {"step": 3}


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_save_follows_links_and_keeps_permissions(path):
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    write_checkpoint(link, {}, {"step": 4})
    assert read_checkpoint(path)[1] == {"step": 4}
    assert path.stat().st_mode & 0o777 == 0o600


def test_no_changed_bit_is_read_as_other_contents(path):
    contents, original = path.read_bytes(), read_checkpoint(path)
    for position in range(len(contents)):
        changed = bytearray(contents)
        changed[position] ^= 1 << position % 3
        path.write_bytes(changed)
        try:
            tensors, metadata = read_checkpoint(path)
        except ValueError as error:
            assert path.name in str(error)
        else:
            torch.testing.assert_close((tensors, metadata), original, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [[2**63, 0], [0, 2**40, 2**40], [2**61, 0, 8], [2**40], [-1]])
def test_absurd_shape_is_reported(path, shape):
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}
    about = {"format": "ppl-checkpoint", "version": "1", "record": "{}"}
    header = json.dumps({"__metadata__": about, "x": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ValueError, match=r"Cannot load .* damaged"):
        read_checkpoint(path)


def test_dtype_that_the_format_lacks_is_reported(path):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"'wave' has dtype torch\.complex128"):
        write_checkpoint(path, {"wave": torch.ones(2, dtype=torch.complex128)}, {})
    assert path.read_bytes() == before
