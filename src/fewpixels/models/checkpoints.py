"""Reading a checkpoint without running its code unasked, and finding the weights in it."""

import argparse
import pickle
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fewpixels.core.errors import InputError, as_input_error, notes
from fewpixels.models.formats import Format, format_of, require_trust

RAW = "raw"
"""As a checkpoint's entry: the weights that are not averaged, whatever their name."""

_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
_AVERAGED = re.compile(
    r"(?<![a-z])(ema|swa|shadow|averaged|avg[._](model|state|net|weights|params)|(model|dict|net)[._]avg)(?![a-z])"
)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
TOP = "top"
"""The name of the tensors that are not nested."""
# What torch.save put first before it wrote zip files.
_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
# Training scripts often save their options and a best score beside the weights.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?SU"},
]


@dataclass(frozen=True)
class Checkpoint:
    """A file, and the user's choice among its sets of weights: FILE#ENTRY."""

    path: Path
    entry: str | None = None
    trust: bool = False
    chosen: list[str] = field(default_factory=list, compare=False)
    """What `choose` has returned, at any depth."""

    @classmethod
    def named(cls, name: str | Path, trust: bool) -> Self:
        path = Path(name).expanduser().absolute()
        file, _, entry = path.name.rpartition("#")
        if path.exists() or not (file and entry):
            return cls(path, None, trust)
        return cls(path.with_name(file), entry, trust)

    def __str__(self) -> str:
        return str(self.path) if self.entry is None else f"{self.path}#{self.entry}"

    def read(self) -> dict[str, Tensor]:
        """The tensors of a safetensors or torch.save file, however they are nested."""
        kind = format_of(self.path)
        if kind not in (Format.SAFETENSORS, Format.PICKLE):
            raise InputError(f"{self.path} is a whole {kind} model, not weights. It is a MODEL by itself.")
        if kind is Format.PICKLE:
            return self.weights_in(self.unpickled())
        with as_input_error(f"{self.path} cannot be read as weights; it may be cut off"):
            return load_file(self.path)

    def unpickled(self) -> Any:
        """What torch.save or pickle wrote. Anything beyond tensors and plain values needs trust."""
        path = self.path
        with as_input_error(f"{path} cannot be loaded; it may be cut off"), path.open("rb") as file:
            head = file.read(32)
            if not head.startswith((b"PK", b"\x80")):
                raise InputError(f"{path} is cut off or damaged, or is not from torch.save.")
            try:
                file.seek(0)
                with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings(action="ignore"):
                    return torch.load(file, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError as error:
                holds = "is a pickle that torch's safe loader cannot read"
                if "GLOBAL" in str(error):
                    holds = "holds pickled Python objects"
        require_trust(path, holds, self.trust, "torch.save(model.state_dict(), FILE)")
        with as_input_error(f"{path} cannot be unpickled; the code that it names must be importable"):
            # For the modules that it names.
            search_too(Path.cwd(), path.parent)
            with path.open("rb") as file:
                if head.startswith(b"PK") or _TORCH_MAGIC in head:
                    return torch.load(file, map_location="cpu", weights_only=False)
                return pickle.load(file)

    def choose(self, names: Collection[str]) -> str:
        """Among several sets of weights: the user's choice, or else the averaged ones, which are deployed."""
        averaged = [name for name in names if is_averaged(name)]
        raw = [name for name in names if name not in averaged]
        raw = [name for name in raw if name.partition(".")[0] in _USUAL_KEYS] or raw
        preferred = raw if self.entry == RAW else averaged
        chosen = [name for name in names if f".{self.entry}." in f".{name}."] or preferred or raw or averaged
        if len(chosen) != 1:
            raise InputError(
                f"{self.path} holds several sets of weights ({', '.join(names)}). Choose one, as in "
                f"{self.path.name}#{chosen[0]}."
            )
        if self.entry is None and averaged and raw:
            notes.warning(
                "fewpixels: Taking the averaged weights (%s). For the others, give %s#%s.",
                chosen[0],
                self.path.name,
                RAW,
            )
        self.chosen.append(chosen[0])
        return chosen[0]

    def check_entry_found(self) -> None:
        if self.entry not in (None, RAW) and f".{self.entry}." not in f".{'.'.join(self.chosen)}.":
            raise InputError(f"{self.path} has no set of weights named {self.entry!r}.")

    def weights_in(self, content: Any) -> dict[str, Tensor]:
        """The one set of weights to use, out of all the tensors that the file holds."""
        try:
            sets = dict(_sets_in(content, ()))
        except RecursionError:
            raise InputError(f"{self.path} nests its entries too deeply, or within themselves.") from None
        raw = {name: state for name, state in sets.items() if not is_averaged(name)}
        # Tensors in a list, such as a history of scores, are the weights only if no others have names.
        raw = {name: state for name, state in raw.items() if not _is_list(state)} or raw
        most = max(map(len, raw.values()), default=0)

        def is_network(name: str) -> bool:
            """A meter or a random generator's state is small beside a network."""
            state = sets[name]
            if name == TOP and len(state) != most:
                return False
            return len(state) > most / 4 or _has_layer(state) or name in (*_USUAL_KEYS, self.entry)

        names = [name for name in sets if (name in raw or is_averaged(name)) and is_network(name)]
        if not names:
            raise InputError(
                f"{self.path} holds no weights. Save them: torch.save(model.state_dict(), FILE)."
            )
        chosen = self.choose(names)
        raw_networks = [raw[name] for name in names if name in raw]
        if chosen not in raw and len(raw_networks) == 1:
            return _with_statistics(sets[chosen], raw_networks[0])
        return sets[chosen]


def is_averaged(name: str) -> bool:
    """Whether it names EMA or SWA weights, in snake_case or CamelCase."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
    return bool(_AVERAGED.search(words.lower()))


def entries_of(content: Any) -> dict[str, Any]:
    """Of a dict, or of a list by their places."""
    if isinstance(content, Mapping):
        return {str(key): value for key, value in content.items()}
    if isinstance(content, list | tuple):
        return {str(place): value for place, value in enumerate(content)}
    return {}


def search_too(*folders: Path) -> None:
    """Lets Python import from these folders, after all others."""
    sys.path += [str(folder) for folder in dict.fromkeys(folders) if str(folder) not in sys.path]


def _sets_in(content: Any, path: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each dict or list of tensors, named by the keys that lead to it."""
    entries = entries_of(content.state_dict() if isinstance(content, nn.Module) else content)
    if "steps" in entries_of(entries.get("ema_state_dict")):
        # MMEngine swaps the two as it saves, so its state_dict holds the average already.
        del entries["ema_state_dict"]
    state = {
        key: value
        for key, value in entries.items()
        if isinstance(value, Tensor) or key.endswith("_extra_state")
    }
    if any(getattr(value, "ndim", 0) for value in state.values()):
        yield ".".join(path) or TOP, state
    for key, value in entries.items():
        optimiser = "optim" in key or (isinstance(value, Mapping) and "param_groups" in value)
        if key not in state and not optimiser:
            yield from _sets_in(value, (*path, key))


def _has_layer(state: Mapping[str, Tensor]) -> bool:
    return any(key.endswith("weight") and value.ndim > 1 for key, value in state.items())


def _is_list(state: Mapping[str, Tensor]) -> bool:
    return all(key.isdigit() for key in state)


def _with_statistics(averaged: dict[str, Tensor], raw: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some libraries average the parameters alone, and use them with the raw network's batch statistics."""
    learnt = [key for key in raw if not key.endswith(_STATISTICS)]
    if _is_list(averaged) and len(averaged) == len(learnt):
        return raw | dict(zip(learnt, averaged.values(), strict=True))
    return raw | averaged if averaged.keys() == set(learnt) else averaged
