"""The run folder on disk. A file is either absent or whole, whenever the process dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from fewpixels.core.errors import CertificateError, InputError, as_input_error
from fewpixels.core.files import unfinished, write_atomically
from fewpixels.runs.store.manifest import Manifest
from fewpixels.runs.store.shard import Shard

MANIFEST = "manifest.json"
SUMMARY = "summary.json"
TIMING = "timing.json"
DISPROVED = "disproved.txt"
_LOCK = ".lock"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def started(self) -> bool:
        return (self.path / MANIFEST).exists()

    def check_usable(self) -> None:
        """Refuse anything that is neither empty nor a run."""
        if not self.path.exists() or self.started:
            return
        ours = {_LOCK, unfinished(self.path / MANIFEST).name}
        if not self.path.is_dir() or any(entry.name not in ours for entry in self.path.iterdir()):
            raise InputError(f"{self.path} is neither an empty folder nor a run. Choose another place.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system lets go of the lock if the process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another command is writing to {self.path}.") from None
        with lock:
            yield

    def read_manifest(self) -> Manifest:
        if not self.started:
            raise InputError(f"{self.path} is not a run: it has no {MANIFEST}.")
        with as_input_error(f"{self.path / MANIFEST} is damaged"):
            return Manifest.from_json((self.path / MANIFEST).read_text(encoding="utf-8"))

    def write_manifest(self, manifest: Manifest) -> Manifest:
        """Returns it as stored, which is what shards are tied to."""
        write_atomically(self.path / MANIFEST, manifest.to_json().encode())
        return self.read_manifest()

    def shard_path(self, number: int) -> Path:
        return self.path / "shards" / f"{number:06d}.safetensors"

    def stored_shards(self, manifest: Manifest) -> list[int]:
        return [number for number in range(manifest.shards) if self.shard_path(number).exists()]

    def made_under(self, manifest: Manifest, number: int) -> Manifest:
        """The manifest that a stored shard is tied to: this one, or one that it extends."""
        if manifest.extends is None:
            return manifest
        claimed = Shard.claimed_identity(self.shard_path(number))
        return next((step for step in manifest.history if _identity(step, number) == claimed), manifest)

    def finished_shards(self, manifest: Manifest) -> list[int]:
        """The stored ones, less those that an extension has yet to reach."""
        return [
            number
            for number in self.stored_shards(manifest)
            if self.made_under(manifest, number).work_on(number) == manifest.work_on(number)
        ]

    def read_shard(self, manifest: Manifest, number: int) -> Shard:
        """It has the attacks and budgets of the manifest that it was made under."""
        own = self.made_under(manifest, number)
        return Shard.read(self.shard_path(number), _identity(own, number), own.format)

    def mark_disproved(self, cause: str) -> None:
        write_atomically(self.path / DISPROVED, f"{cause}\n".encode())

    def check_not_disproved(self) -> None:
        """Its other radii, and each search that they spared, rest on the same false proof."""
        if (self.path / DISPROVED).exists():
            raise CertificateError(
                f"{self.path} gives no figures: an example lay within a certified radius. See {DISPROVED}."
            )

    def set_aside(self, number: int) -> Path:
        """Take a damaged shard out of the run without deleting it. Returns its new path."""
        return self.shard_path(number).replace(self.shard_path(number).with_suffix(".damaged"))

    def write_shard(self, manifest: Manifest, number: int, shard: Shard) -> None:
        self.shard_path(number).parent.mkdir(exist_ok=True)
        write_atomically(self.shard_path(number), shard.to_bytes(_identity(manifest, number)))


def _identity(manifest: Manifest, number: int) -> str:
    return f"{manifest.identity}/{number}"
