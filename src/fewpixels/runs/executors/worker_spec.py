"""All that a worker in another process needs, and how it starts from that."""

import io
import pickle
import sys
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import cloudpickle
import torch
from torch import Tensor
from torch.serialization import default_restore_location

from fewpixels import __version__
from fewpixels.attacks import Attack
from fewpixels.classifier.internals import may_have_hooks
from fewpixels.classifier.optimise.recipes import Recipe
from fewpixels.classifier.precision import Switches
from fewpixels.classifier.prepared import prepare, usable_device
from fewpixels.core.errors import RAISED_BY_MODEL, InputError, as_input_error, one_line
from fewpixels.core.files import hash_of
from fewpixels.core.findings import Code
from fewpixels.models.checkpoints import search_too
from fewpixels.models.code import MODULE_PREFIX
from fewpixels.models.loading import load_model
from fewpixels.models.model import Model, ModelSource
from fewpixels.runs.executors.worker import Outcome, Progress, Worker
from fewpixels.runs.shard_input import ShardInput
from fewpixels.runs.store.manifest import Manifest, same_fingerprint

# The run reports the driver's findings, so these would go unseen if only a worker had them.
WEAKER_SEARCH = {Code.MISSING_GRADIENTS, Code.NOT_CONVERTED, Code.SCRIPT_AS_IT_IS}


@dataclass(frozen=True)
class WorkerSpec:
    manifest: Manifest
    model: bytes | ModelSource
    """Pickled, or where to load it from."""
    attacks: bytes
    probe: Tensor
    threads: int
    import_paths: list[Path]
    version: str = __version__
    precision: Switches = field(default_factory=Switches.current)


def worker_spec_for(
    manifest: Manifest, model: Any, attacks: list[Attack], probe: Tensor, threads: int
) -> WorkerSpec:
    with as_input_error("The attacks cannot be sent to workers"):
        pickled_attacks = _pickled(attacks)
    import_paths = [Path(entry).absolute() for entry in sys.path]
    return WorkerSpec(manifest, _sendable(model), pickled_attacks, probe, threads, import_paths)


def _sendable(model: Any) -> bytes | ModelSource:
    """The model itself if possible, so that a worker needs no file. Otherwise where to load it from."""
    reloadable = (
        isinstance(model, Model) and model.own_hash() == model.hash_as_loaded and not may_have_hooks(model)
    )
    if not reloadable:
        remedy = "Give fp.load_model a function that builds all of it"
        with as_input_error(f"The model cannot be sent to workers. {remedy}"):
            return _pickled(model)
    # An exported graph is always loaded from its file, and so is a model that cannot be pickled.
    if not model.declared:
        with suppress(Exception):
            return _pickled(model)
    return cast(ModelSource, model.source)


def _pickled(value: Any) -> bytes:
    # A module that was loaded from the user's file has no name that another process could import.
    for name, module in list(sys.modules.items()):
        if name.startswith(MODULE_PREFIX):
            cloudpickle.register_pickle_by_value(module)
    torch.save(value, buffer := io.BytesIO(), pickle_module=cloudpickle)
    return buffer.getvalue()


def _unpickled(content: bytes, device: torch.device) -> Any:
    """What was on one of the driver's GPUs goes to this worker's device."""

    def place(storage: Any, saved_on: str) -> Any:
        return default_restore_location(storage, "cpu" if saved_on == "cpu" else str(device))

    return torch.load(io.BytesIO(content), map_location=place, pickle_module=pickle, weights_only=False)


class RemoteWorker:
    """A `Worker` in another process. It returns errors as values, so they reach the driver intact."""

    def __init__(self, spec: WorkerSpec, device: str, on_progress: Progress) -> None:
        self._on_progress, self._cleanup = on_progress, ExitStack()
        self._worker: Worker | Exception
        try:
            self._worker = self._start(spec, device)
        except Exception as error:  # Loading runs the user's code.
            self._worker = _portable(error)

    def _start(self, spec: WorkerSpec, device_name: str) -> Worker:
        if spec.version != __version__:
            raise InputError(f"A worker has fewpixels {__version__}, but the driver has {spec.version}.")
        torch.set_num_threads(spec.threads)
        spec.precision.apply()
        search_too(*spec.import_paths)
        device, manifest = usable_device(device_name), spec.manifest
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with as_input_error("A worker cannot load the model or the attacks"):
            attacks = _unpickled(spec.attacks, device)
            model = _received(spec.model, device)
        prepared = self._cleanup.enter_context(prepare(model, spec.probe, manifest.settings.seed, device))
        same_weights = hash_of(prepared.weights) == manifest.model.sha256
        if not (same_weights and same_fingerprint(prepared.fingerprint(), manifest.model.fingerprint)):
            raise InputError("A worker's copy of the model has other weights or outputs than the driver's.")
        if weaker := (prepared.health.codes & WEAKER_SEARCH) - set(manifest.health):
            raise InputError(
                f"A worker cannot search the model as the driver can ({', '.join(sorted(weaker))}). "
                "Give it the driver's packages, or run without workers."
            )
        return Worker(manifest, prepared, attacks)

    def close(self) -> None:
        self._cleanup.close()

    def recipe(self, fixed: Recipe | None) -> Recipe | Exception:
        return self._worker if isinstance(self._worker, Exception) else self._worker.recipe(fixed)

    def outcome(self, shard_input: ShardInput, recipe: Recipe) -> Outcome:
        if isinstance(self._worker, Exception):
            return Outcome(shard_input.number, self._worker)
        result = self._worker.outcome(shard_input, recipe, self._on_progress).result
        return Outcome(shard_input.number, _portable(result) if isinstance(result, Exception) else result)


def _received(model: bytes | ModelSource, device: torch.device) -> Any:
    if isinstance(model, bytes):
        return _unpickled(model, device)
    return load_model(model.spec, weights=model.weights, mean=model.mean, std=model.std, trust=model.trusted)


def _portable(error: Exception) -> Exception:
    """The error as another process can raise it, with its traceback as a note."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    notes = [*getattr(error, "__notes__", ()), f"In a worker:\n{frames}"]
    try:
        copied: Exception = pickle.loads(pickle.dumps(error))
    except Exception:  # The user's own exception may not survive pickling.
        copied = RuntimeError(one_line(error))
    # Its class may be one that only this process can import.
    if RAISED_BY_MODEL in notes and type(copied).__module__.partition(".")[0] not in ("builtins", "torch"):
        copied = RuntimeError(one_line(error))
    copied.__notes__ = notes
    return copied
