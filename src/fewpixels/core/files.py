"""Writing a file so that it is either absent or whole, and hashing what goes into it."""

import csv
import hashlib
import io
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor


def write_atomically(path: Path, content: bytes) -> None:
    try:
        with unfinished(path).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        # On a full disk, the error names no file, and the part that was written takes the last room.
        with suppress(OSError):
            unfinished(path).unlink()
        raise OSError(error.errno, error.strerror, str(path)) from error
    unfinished(path).replace(path)


def unfinished(path: Path) -> Path:
    """Where a file lies while it is being written."""
    return path.with_name(f".{path.name}.unfinished")


def hash_of(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        plain = (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).detach().cpu()
        digest.update(f"{plain.dtype}{tuple(plain.shape)}".encode())
        digest.update(plain.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def checksum(text: str, tensors: dict[str, Tensor]) -> str:
    encoded = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return hash_of([encoded, *(tensors[name] for name in sorted(tensors))])


def write_tensors(path: Path, tensors: dict[str, Tensor], key: str, text: str) -> None:
    """As safetensors, with `text` under `key` and a checksum of both under "sha256"."""
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_atomically(path, save(plain, {key: text, "sha256": checksum(text, plain)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A safetensors file's tensors and metadata: copies, since Windows cannot replace a mapped file."""
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118, it is no dict
        return tensors, dict(file.metadata() or {})


def escape_formula(cell: str) -> str:
    """Text that is safe in a CSV file: a spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def csv_table(rows: Iterable[Sequence[object]]) -> str:
    """No cell of text can pass for a formula."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue()
