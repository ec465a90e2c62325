"""The model file that a training writes: locked while it trains, verified, and never overwritten."""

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
from fewpixels.core.errors import InputError
from fewpixels.models.model_file import Card, has_card, read_model_file, write_model_file
from fewpixels.training import distributed


@dataclass(frozen=True)
class Output:
    path: Path
    card: Card
    identity: str
    """A hash of everything that the result depends on."""

    @property
    def checkpoint(self) -> Path:
        return self.path.with_name(f"{self.path.name}.resume")

    def is_finished(self) -> bool:
        """Whether this very training has been done. Any other file in its place is refused."""
        if not self.path.exists():
            return False
        stored = read_model_file(self.path, self.card.kind)[0].training if has_card(self.path) else {}
        if stored.get("identity") != self.identity:
            raise _file_in_the_way(self.path)
        return True

    def save_model(
        self,
        network: nn.Module,
        record: dict[str, Any],
        trained_outputs: Callable[[], Tensor],
        reloaded_outputs: Callable[[Path], Tensor],
    ) -> None:
        """Write the model file, but only if it loads as a model that gives the trained one's outputs."""
        if not distributed.is_main_process():
            return
        record = record | {
            "identity": self.identity,
            "version": __version__,
            "threads": torch.get_num_threads(),
            "processes": distributed.world_size(),
        }
        unchecked = self.path.with_name(f"{self.path.name}.unchecked")
        device = next(network.parameters()).device
        with torch.no_grad(), seeded(0, device):
            expected = trained_outputs()
        # A new network is in training mode, so weights taken in that mode suit a plain `load_state_dict`.
        card = replace(self.card, training=record, mode="train")
        write_model_file(unchecked, card, network.train().state_dict())
        network.eval()
        with torch.no_grad(), seeded(0, device):
            actual = reloaded_outputs(unchecked)
        if not agree(expected, actual.to(expected), 5e-3):
            raise InputError(
                f"{self.path.name} was not written: loaded again, the model gives other outputs than the one "
                "that was trained. Some of its state is probably not in its state_dict, such as a random "
                f"tensor that is no buffer. The weights are kept in {unchecked.name}."
            )
        unchecked.replace(self.path)
        self.checkpoint.unlink(missing_ok=True)


def output_path(out: str | Path) -> Path:
    """Refuses what is certainly in the way, before the data is read."""
    path = Path(out).expanduser().absolute()
    if path.exists() and not has_card(path):
        raise _file_in_the_way(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def locked_output(path: Path, card: Card, *depends_on: Any) -> Iterator[Output]:
    """Keeps a second command away from the same file.

    The identity hashes the `repr` of dataclasses. If one is renamed, finished trainings are not recognised.
    """
    identity = hashlib.sha256(json.dumps([card, *depends_on], default=repr).encode()).hexdigest()
    lock_file = path.with_name(f".{path.name}.lock")
    try:
        lock = FileLock(lock_file).acquire(timeout=0) if distributed.is_main_process() else nullcontext()
    except Timeout:
        raise InputError(f"Another command is training {path}.") from None
    with lock:
        distributed.barrier()
        yield Output(path, card, identity)
        # The other processes go on to load the file that the main one has written.
        distributed.barrier()
    # The finished file now keeps other commands from writing.
    lock_file.unlink(missing_ok=True)


def _file_in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} exists and is not the result of this command: the settings, the data or the network's "
        "code may have changed. Nothing is overwritten."
    )
