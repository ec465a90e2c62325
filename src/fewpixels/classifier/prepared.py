"""A model made ready for attack."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fewpixels.classifier.batch_sizes import chunk_size, voting_chunk_size
from fewpixels.classifier.graphs.packaged import Packaged
from fewpixels.classifier.graphs.surrogate import with_surrogate
from fewpixels.classifier.health import Health, agree, check_health, probe_loss, scores_of
from fewpixels.classifier.identity import hash_of_operations, hostile_images
from fewpixels.classifier.isolation import Borrowed, seeded
from fewpixels.classifier.maite import FromSequences, follows_maite
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.precision import true_float32
from fewpixels.classifier.soft_votes import with_soft_votes
from fewpixels.classifier.wrapper import Chunks
from fewpixels.core.errors import InputError, as_input_error, notes
from fewpixels.core.findings import Code
from fewpixels.core.judge import Judge
from fewpixels.voting.model import votings_in

FINGERPRINT_LOGITS = 16


@dataclass(frozen=True)
class PreparedModel:
    health: Health
    judge: Judge
    """It calls the user's own model."""
    weights: list[Tensor]
    restore: Callable[[], bool]
    """Puts the model's weights back as they were given, and says whether it had changed any."""

    @property
    def device(self) -> torch.device:
        return self.health.probe.device

    @property
    def classes(self) -> int:
        return self.health.logits.shape[1]

    def fingerprint(self) -> list[list[float]] | None:
        """Some logits on clean and on speckled images. None if a seed does not make them repeat."""
        images = torch.cat([self.health.probe, hostile_images(self.health.probe[0])])

        def take() -> Tensor:
            with seeded(0, self.device), true_float32():
                return self.health.classifier.logits(images)

        logits = take()
        if self.judge.random and not agree(logits, take(), 1e-5):
            return None
        logits = logits.nan_to_num()
        return torch.cat([logits.topk(2).values, logits[:, :FINGERPRINT_LOGITS]], 1).tolist()

    def operations(self) -> str | None:
        """A hash of what the model computes, apart from its weights."""
        classifier = replace(self.health.classifier, chunks=Chunks(1))
        return hash_of_operations(
            classifier.scores, classifier.model, self.health.probe.shape[1:], self.device, self.weights
        )

    def refreshed(self) -> "PreparedModel":
        """For weights that have changed, since an optimised copy is checked against the probe's logits."""
        classifier, probe = self.health.classifier, self.health.probe
        logits = classifier.logits(probe)
        gradient = classifier.gradient(probe, logits.argmax(1), probe_loss)[1]
        return replace(self, health=replace(self.health, logits=logits, gradient=gradient))


@contextmanager
def prepare(
    model: Model, images: Tensor, seed: int, device: str | torch.device | None = None
) -> Iterator[PreparedModel]:
    """Check the model on the first of `images`. Afterwards it and the generators are as before.

    The device "auto" is the CPU for a model that does not work on the accelerator.
    """
    if not callable(model):
        raise InputError(
            f"The model must be callable, not {type(model).__name__}. fp.load_model loads a name."
        )
    if follows_maite(model) and classes_on(adapted := FromSequences(model), images[:1]):
        model = adapted
    where = (_device_of(model) or images.device) if device is None else usable_device(device)
    with ExitStack() as held:
        try:
            prepared = held.enter_context(_prepared_on(model, images, seed, where))
        except InputError as error:
            if device != "auto" or where.type == "cpu":
                raise
            prepared = held.enter_context(_prepared_on(model, images, seed, torch.device("cpu")))
            notes.warning("fewpixels: Working on the CPU. %s", error)
        yield prepared


@contextmanager
def _prepared_on(model: Model, images: Tensor, seed: int, where: torch.device) -> Iterator[PreparedModel]:
    home = _device_of(model)
    if isinstance(model, nn.Module) and home not in (None, where):
        with as_input_error(
            f"The model cannot be copied to {where}; move it yourself, or choose the device {home}"
        ):
            model = copy.deepcopy(model).to(where)
    if where.type == "mps" and images.dtype == torch.float64:
        raise InputError("MPS has no float64. Convert the images with .float().")
    own_precision = torch.autocast(where.type, enabled=False)
    with torch.inference_mode(False), torch.no_grad(), own_precision, seeded(seed, where):
        borrowed = Borrowed(model)
        # A graph runs on the CPU wherever its images are.
        pinned = any(isinstance(each, Packaged) for root in borrowed.roots for each in root.modules())
        size = chunk_size(images[0].numel(), torch.device("cpu") if pinned else where)
        if votings_in(model):
            size = voting_chunk_size(images[0, 0].numel(), where)
        try:
            health = check_health(model, borrowed, images, where, size)
            health = with_soft_votes(with_surrogate(health, images), images)
            judge = Judge(health.classifier.scores, Code.RANDOM_OUTPUTS in health.codes)
            yield PreparedModel(health, judge, borrowed.tensors(), borrowed.restore)
        finally:
            borrowed.give_back()


def classes_on(model: Model, images: Tensor) -> int | None:
    """How many classes the model scores for these images; None if it cannot take them."""
    where = _device_of(model) or images.device
    with torch.inference_mode(False), seeded(0, where), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        borrowed = Borrowed(model)
        try:
            return scores_of(model, borrowed, images.to(where)).shape[1]
        except Exception:  # The user's code may raise anything. An attack reports it, if it matters.
            return None
        finally:
            borrowed.give_back()


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def usable_device(name: str | torch.device) -> torch.device:
    name = best_device() if name == "auto" else name
    with as_input_error(f"The device '{name}' cannot be used"):
        trial = torch.zeros(1, device=name)
        trial.item()
        return trial.device


def _device_of(model: Model) -> torch.device | None:
    owner = getattr(model, "__self__", model)
    tensors = [*owner.parameters(), *owner.buffers()] if isinstance(owner, nn.Module) else []
    return tensors[0].device if tensors else None
