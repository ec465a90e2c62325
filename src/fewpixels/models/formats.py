"""Telling what a model file holds from its content, since people name any of them model.pt."""

import zipfile
from enum import StrEnum
from pathlib import Path

from fewpixels.core.errors import InputError, as_input_error

_OTHER_FRAMEWORKS = (".h5", ".hdf5", ".keras", ".tflite", ".pb", ".mlmodel", ".engine", ".caffemodel")


class Format(StrEnum):
    SAFETENSORS = "safetensors"
    PICKLE = "torch.save"
    TORCHSCRIPT = "TorchScript"
    EXPORTED = "torch.export"
    ONNX = "ONNX"


def format_of(path: Path) -> Format:
    """Reads only the file's head and its list of members."""
    with as_input_error(f"{path} cannot be read; it may be cut off"):
        with path.open("rb") as file:
            head = file.read(64)
        if head.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`.")
        if head[8:9] == b"{" and head[6:8] == b"\0\0":
            return Format.SAFETENSORS
        if head.lstrip().startswith(b"<"):
            raise InputError(f"{path} is a web page, not weights. Its download probably failed.")
        if head.startswith(b"PK\3\4"):
            with zipfile.ZipFile(path) as archive:
                members = {name.rpartition("/")[2] for name in archive.namelist()}
            if "constants.pkl" in members:
                return Format.TORCHSCRIPT
            if members & {"archive_format", "serialized_exported_program.json"}:
                return Format.EXPORTED
    if path.suffix.lower() in _OTHER_FRAMEWORKS and not head.startswith(b"\x08"):
        raise InputError(f"{path} is another framework's model. Convert it to ONNX.")
    # Every ONNX writer puts the version first, as protobuf's field 1.
    return Format.ONNX if head.startswith(b"\x08") else Format.PICKLE


def require_trust(path: Path, holds: str, trust: bool, instead: str) -> None:
    if not trust:
        raise InputError(
            f"{path} {holds}, and loading that can run any code on this machine. Pass --trust (trust=True) "
            f"if you trust whoever made it, or ask them for {instead}."
        )
