"""Loading TorchScript and torch.export archives without the device that they were saved on."""

import io
import re
import zipfile
from pathlib import Path

import torch

_IN_JSON = re.compile(rb'\{"type": ?"(?:cuda|mps|xpu)", ?"index": ?\w+\}')
_IN_CODE = re.compile(rb'torch\.device\("(?:cuda|mps|xpu)(?::[0-9]+)?"\)')


def for_the_cpu(path: Path) -> tuple[io.BytesIO, list[str]]:
    """A copy of the archive that names only the CPU, and the names of its members. It may run code."""
    copied = io.BytesIO()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copied, "w") as result:
        names = archive.namelist()
        for name in names:
            result.writestr(name, _moved(name, archive.read(name)))
    copied.seek(0)
    return copied, names


def _moved(name: str, content: bytes) -> bytes:
    if name.endswith(".json"):
        return _IN_JSON.sub(b'{"type": "cpu", "index": null}', content)
    if name.endswith(".py"):
        # At the same length, since other members point into the code.
        return _IN_CODE.sub(lambda found: b'torch.device("cpu")'.ljust(len(found[0])), content)
    if name.endswith(".pt") and content:
        saved = io.BytesIO()
        torch.save(torch.load(io.BytesIO(content), map_location="cpu", weights_only=False), saved)
        return saved.getvalue()
    return content
