"""Where a training writes: its model file, and beside it the checkpoint that lets it resume."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from fewpixels import __version__
from fewpixels.classifier.health import agree
from fewpixels.classifier.isolation import seeded
from fewpixels.core.errors import InputError, blamed_on
from fewpixels.core.files import checksum, read_tensors, write_tensors
from fewpixels.models.model_file import Card, has_card, read_model_file, write_model_file
from fewpixels.training import distributed


@dataclass(frozen=True)
class Output:
    path: Path
    identity: str
    """A hash of everything that the result depends on."""

    @property
    def checkpoint(self) -> Path:
        return self.path.with_name(f"{self.path.name}.resume")

    def finished(self, kind: str) -> bool:
        """Whether this very training has been done. Any other file in its place is refused."""
        if not self.path.exists():
            return False
        if (
            not has_card(self.path)
            or read_model_file(self.path, kind)[0].training.get("identity") != self.identity
        ):
            raise _taken(self.path)
        return True

    def save_progress(self, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        text = json.dumps({"identity": self.identity, "version": __version__, **notes})
        if distributed.leads():
            write_tensors(self.checkpoint, tensors, "notes", text)

    def load_progress(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        if not self.checkpoint.exists():
            return None
        with blamed_on(f"{self.checkpoint} is damaged. Delete it to start again"):
            tensors, metadata = read_tensors(self.checkpoint)
            notes = json.loads(metadata["notes"])
            if checksum(metadata["notes"], tensors) != metadata["sha256"]:
                raise ValueError("wrong checksum")
        if (notes.pop("identity"), notes.pop("version")) != (self.identity, __version__):
            raise InputError(
                f"{self.checkpoint} is from a training with other settings, data or version. Repeat that "
                "command to finish it, choose another file, or delete it."
            )
        return tensors, notes

    def finish(
        self, card: Card, network: nn.Module, trained: Callable[[], Tensor], loaded: Callable[[Path], Tensor]
    ) -> None:
        """Write the model file, but only if it gives back the model that was trained.

        `trained` computes some outputs of `network`, and `loaded` the same ones from a file, as a user would.
        """
        training = card.training | {
            "identity": self.identity,
            "version": __version__,
            "threads": torch.get_num_threads(),
            "processes": distributed.size(),
        }
        if not distributed.leads():
            return
        trial, device = self.path.with_name(f"{self.path.name}.unchecked"), next(network.parameters()).device
        with torch.no_grad(), seeded(0, device):
            wanted = trained()
        # A new network is in training mode, so these weights also suit a plain `load_state_dict`.
        write_model_file(trial, replace(card, training=training, mode="train"), network.train().state_dict())
        network.eval()
        with torch.no_grad(), seeded(0, device):
            found = loaded(trial)
        if not agree(wanted, found.to(wanted), 5e-3):
            raise InputError(
                f"{self.path.name} was not written: loaded again, the model gives other outputs than the one "
                "that was trained. Some of its state is probably not in its state_dict, such as a random "
                f"tensor that is no buffer. The weights are kept in {trial.name}."
            )
        trial.replace(self.path)
        self.checkpoint.unlink(missing_ok=True)


def output_path(out: str | Path) -> Path:
    """Refuses what is certainly in the way, before the data is read."""
    path = Path(out).expanduser().absolute()
    if path.exists() and not has_card(path):
        raise _taken(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def claimed(path: Path, *depends_on: Any) -> Iterator[Output]:
    """Keeps a second command away from the same file."""
    mark = path.with_name(f".{path.name}.lock")
    try:
        lock = FileLock(mark).acquire(timeout=0) if distributed.leads() else nullcontext()
    except Timeout:
        raise InputError(f"Another command is training {path}.") from None
    with lock:
        distributed.meet()
        yield Output(path, hashlib.sha256(json.dumps(depends_on, default=repr).encode()).hexdigest())
        # The others go on to load the file that the first has written.
        distributed.meet()
    # The finished file now keeps other commands from writing.
    mark.unlink(missing_ok=True)


def _taken(path: Path) -> InputError:
    return InputError(
        f"{path} exists and is not the result of this command: the settings, the data or the network's "
        "code may have changed. Nothing is overwritten."
    )
