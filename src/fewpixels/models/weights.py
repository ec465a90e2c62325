"""Reading a checkpoint without running its code unasked, and fitting it to a network."""

import argparse
import pickle
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.models.formats import Format, format_of, require_trust
from fewpixels.models.model_file import has_card, read_card

_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
# Added by DataParallel, torch.compile and Lightning.
_WRAPPERS = re.compile(r"^(?:(?:module|model|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
# Training scripts often save their options and a best score beside the weights.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    *(type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int32, np.int64)),
]


def read_weights(path: Path, trust: bool = False) -> dict[str, Tensor]:
    """The tensors of a safetensors or torch.save file, however they are nested."""
    kind = format_of(path)
    if kind not in (Format.SAFETENSORS, Format.PICKLE):
        raise InputError(f"{path} is a whole {kind} model, not weights. It is a MODEL by itself.")
    with blamed_on(f"{path} cannot be read as weights; it may be cut off"):
        return load_file(path) if kind is Format.SAFETENSORS else _unnest(unpickled(path, trust), path)


def unpickled(path: Path, trust: bool) -> Any:
    """What torch.save wrote. Anything beyond tensors and plain values needs `trust`."""
    with blamed_on(f"{path} cannot be loaded; it may be cut off"):
        try:
            with torch.serialization.safe_globals(_HARMLESS), path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if "GLOBAL" not in str(error):
                raise InputError(f"{path} is damaged, or is not from torch.save.") from error
    require_trust(path, "holds pickled Python objects", trust, "torch.save(model.state_dict(), FILE)")
    with blamed_on(f"{path} cannot be unpickled; the code that it names must be importable"):
        # For the modules that it names.
        search_too(Path.cwd(), path.parent)
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=False)


def search_too(*folders: Path) -> None:
    sys.path += [str(folder) for folder in dict.fromkeys(folders) if str(folder) not in sys.path]


def _tensors_under(value: Any) -> int:
    value = value.state_dict() if isinstance(value, nn.Module) else value
    return (
        sum(map(_tensors_under, value.values())) if isinstance(value, Mapping) else isinstance(value, Tensor)
    )


def _unnest(checkpoint: Any, path: Path) -> dict[str, Tensor]:
    checkpoint = checkpoint.state_dict() if isinstance(checkpoint, nn.Module) else checkpoint
    entries = (
        {str(key): value for key, value in checkpoint.items()} if isinstance(checkpoint, Mapping) else {}
    )
    state = {
        key: value
        for key, value in entries.items()
        if isinstance(value, Tensor) or key.endswith("_extra_state")
    }
    nested = [
        key for key in entries if key not in state and "optim" not in key and _tensors_under(entries[key])
    ]
    usual = [key for key in nested if key in _USUAL_KEYS]
    chosen = usual or [key for key in nested if _tensors_under(entries[key]) > len(state)]
    if state and not chosen:
        return state
    if len(chosen) != 1:
        found = f"several sets of weights ({', '.join(chosen)})" if chosen else "no weights"
        raise InputError(f"{path} holds {found}. Save the one to use: torch.save(model.state_dict(), FILE).")
    return _unnest(entries[chosen[0]], path)


def bare(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_WRAPPERS.sub("", key): tensor for key, tensor in state.items()}


def load_weights(network: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    """Every key must match: a layer left at its random start would give a wrong figure, not an error."""
    if has_card(path):
        network.train(read_card(path).mode == "train")
    own = network.state_dict()
    if not state.keys() <= own.keys():
        names = {_WRAPPERS.sub("", key): key for key in own}
        state = {names.get(key, key): tensor for key, tensor in bare(state).items()}
    # Old checkpoints lack this counter, which evaluation never reads.
    state = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")} | dict(state)
    problems = {
        "lacks": [key for key in own if key not in state],
        "has the extra": [key for key in state if key not in own],
        "has another shape for": [
            key for key in own if key in state and np.shape(state[key]) != np.shape(own[key])
        ],
    }
    listed = [
        f"{problem} {keys[0]!r}" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
        for problem, keys in problems.items()
        if keys
    ]
    if listed:
        raise InputError(f"{path} does not fit the model: it {'; it '.join(listed)}.")
    network.load_state_dict(state)
