"""All that a worker in another process needs, and how it starts from that."""

import io
import pickle
import sys
from contextlib import ExitStack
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
from fewpixels.core.errors import InputError, blamed_on
from fewpixels.core.files import hash_of
from fewpixels.core.findings import Code
from fewpixels.models.checkpoints import search_too
from fewpixels.models.code import MODULE_PREFIX
from fewpixels.models.loading import load_model
from fewpixels.models.model import Model, ModelSource
from fewpixels.runs.executors.worker import Outcome, Progress, Worker, portable
from fewpixels.runs.shard_input import ShardInput
from fewpixels.runs.store.manifest import Manifest, same_fingerprint

WEAKER_SEARCH = {Code.MISSING_GRADIENTS, Code.NOT_CONVERTED, Code.SCRIPT_AS_IT_IS}


@dataclass(frozen=True)
class WorkerSpec:
    manifest: Manifest
    model: bytes | ModelSource
    attacks: bytes
    probe: Tensor
    threads: int
    import_paths: list[Path]
    version: str = __version__
    precision: Switches = field(default_factory=Switches.current)


def worker_spec_for(
    manifest: Manifest, model: Any, attacks: list[Attack], probe: Tensor, threads: int
) -> WorkerSpec:
    with blamed_on("The attacks cannot be sent to workers"):
        methods = _pickled(attacks)
    return WorkerSpec(
        manifest, _sendable(model), methods, probe, threads, [Path(each).absolute() for each in sys.path]
    )


def _sendable(model: Any) -> bytes | ModelSource:
    """The model itself if possible, so that a worker needs no file. Otherwise where to load it from."""
    reloadable = (
        isinstance(model, Model) and model.own_hash() == model.hash_as_loaded and not may_have_hooks(model)
    )
    if reloadable and model.declared:
        return cast(ModelSource, model.source)
    try:
        with blamed_on(
            "The model cannot be sent to workers. Give fp.load_model a function that builds all of it"
        ):
            return _pickled(model)
    except InputError:
        if reloadable:
            return cast(ModelSource, model.source)
        raise


def _pickled(value: Any) -> bytes:
    # A module that was loaded from the user's file has no name that another process could import.
    for name, module in list(sys.modules.items()):
        if name.startswith(MODULE_PREFIX):
            cloudpickle.register_pickle_by_value(module)
    torch.save(value, buffer := io.BytesIO(), pickle_module=cloudpickle)
    return buffer.getvalue()


def _unpickled(content: bytes, device: torch.device) -> Any:
    def place(storage: Any, home: str) -> Any:
        return default_restore_location(storage, home if home == "cpu" else str(device))

    return torch.load(io.BytesIO(content), map_location=place, pickle_module=pickle, weights_only=False)


class RemoteWorker:
    """It returns errors as values, so that they reach the driver as they are."""

    def __init__(self, brief: WorkerSpec, device: str, on_progress: Progress) -> None:
        self._on_progress, self._held = on_progress, ExitStack()
        self._worker: Worker | Exception
        try:
            self._worker = self._start(brief, device)
        except Exception as error:  # Loading runs the user's code.
            self._worker = portable(error)

    def _start(self, brief: WorkerSpec, device: str) -> Worker:
        if brief.version != __version__:
            raise InputError(f"A worker has fewpixels {__version__}, but the driver has {brief.version}.")
        torch.set_num_threads(brief.threads)
        brief.precision.apply()
        search_too(*brief.import_paths)
        where, source, manifest = usable_device(device), brief.model, brief.manifest
        if where.type == "cuda":
            torch.cuda.set_device(where)
        with blamed_on("A worker cannot load the model or the attacks"):
            attacks = _unpickled(brief.attacks, where)
            model = (
                _unpickled(source, where)
                if isinstance(source, bytes)
                else load_model(
                    source.spec,
                    weights=source.weights,
                    mean=source.mean,
                    std=source.std,
                    trust=source.trusted,
                )
            )
        prepared = self._held.enter_context(prepare(model, brief.probe, manifest.settings.seed, where))
        same = hash_of(prepared.weights) == manifest.model.sha256
        if not (same and same_fingerprint(prepared.fingerprint(), manifest.model.fingerprint)):
            raise InputError("A worker's copy of the model has other weights or outputs than the driver's.")
        # The run reports the driver's findings, so a search that is weaker on a worker would go unseen.
        if weaker := prepared.health.codes & WEAKER_SEARCH - set(manifest.health):
            raise InputError(
                f"A worker cannot search the model as the driver can ({', '.join(sorted(weaker))}). "
                "Give it the driver's packages, or run without workers."
            )
        return Worker(manifest, prepared, attacks)

    def close(self) -> None:
        self._held.close()

    def recipe(self, fixed: Recipe | None) -> Recipe | Exception:
        return self._worker if isinstance(self._worker, Exception) else self._worker.recipe(fixed)

    def outcome(self, part: ShardInput, recipe: Recipe) -> Outcome:
        if isinstance(self._worker, Exception):
            return Outcome(part.number, self._worker)
        result = self._worker.outcome(part, recipe, self._on_progress).result
        return Outcome(part.number, portable(result) if isinstance(result, Exception) else result)
