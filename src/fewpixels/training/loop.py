"""The one training loop. A step depends only on the seed and its number, so a resumed run ends the same."""

import math
import time
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.classifier.isolation import seeded
from fewpixels.core.batch import Batch
from fewpixels.core.errors import InputError, check_positive, whole_number
from fewpixels.core.progress import Bars
from fewpixels.training import distributed
from fewpixels.training.augmentation import Augmentation
from fewpixels.training.checkpoint import LoopState, resume, save_checkpoint
from fewpixels.training.data import TrainingData
from fewpixels.training.output import Output

SECONDS_BETWEEN_CHECKPOINTS = 30
WARM_UP_SHARE = 0.15
MAX_GRADIENT_NORM = 5.0

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    learning_rate: float
    augmentation: Augmentation
    seed: int
    anneal: bool = True
    """Whether the learning rate warms up, and then falls to zero along a cosine."""
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        for name, least in (("epochs", 1), ("batch_size", 2), ("seed", 0)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        check_positive("learning_rate", self.learning_rate)

    def learning_rate_at(self, progress: float) -> float:
        if not self.anneal:
            return self.learning_rate
        cosine = (1 + math.cos(math.pi * (progress - WARM_UP_SHARE) / (1 - WARM_UP_SHARE))) / 2
        return self.learning_rate * (progress / WARM_UP_SHARE if progress < WARM_UP_SHARE else cosine)

    def seed_at(self, step: int) -> int:
        """Negative steps seed the shuffles of the epochs."""
        return self.seed * 2_654_435_761 + step


class Task(nn.Module):
    """A network with its loss and its validation. Other state that must survive a restart goes in buffers."""

    network: nn.Module
    optimizer_type: type[torch.optim.AdamW] = torch.optim.AdamW

    def forward(self, batch: Batch, progress: float) -> Tensor:
        """The loss of one augmented batch. `progress` goes from 0 to 1 over the training."""
        raise NotImplementedError

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        """Model selection goes by the metric "merit": the last epoch with the highest is kept."""
        raise NotImplementedError

    def describe(self, metrics: Metrics) -> str:
        raise NotImplementedError

    def after_step(self, step: int) -> None:
        """A hook that follows each optimizer step. Steps count from 1."""


def fit(
    task: Task,
    data: TrainingData,
    validation_rows: Tensor,
    schedule: Schedule,
    device: torch.device,
    output: Output,
    bars: Bars,
    validate_every: int = 1,
) -> dict[str, Any]:
    """Train, leave the best epoch's weights in `task.network`, and return the record for the model file.

    The last epoch is always validated.
    """
    task.to(device)
    trainable = [weight for weight in task.parameters() if weight.requires_grad]
    optimizer = task.optimizer_type(trainable, weight_decay=schedule.weight_decay, fused=True)
    state = resume(output, task.eval(), optimizer)
    distributed.broadcast_state(task)

    rows = data.split()[0]
    # Equal batches: batch norm fails on a last one with a single image.
    steps_per_epoch = max(1, len(rows) // schedule.batch_size)
    processes = distributed.world_size()
    if processes > 1 and len(rows) // steps_per_epoch < 2 * processes:
        raise InputError(
            f"{processes} processes share each batch, so it needs at least {2 * processes} images. "
            "Raise --batch-size."
        )
    show = bars.add("Training", len(rows) * schedule.epochs, len(rows) * state.step // steps_per_epoch)
    saved_at = time.perf_counter()
    started_at = saved_at - state.seconds
    for epoch in range(state.step // steps_per_epoch, schedule.epochs):
        with seeded(schedule.seed_at(-1 - epoch), torch.device("cpu")):
            shuffled = rows[torch.randperm(len(rows))].tensor_split(steps_per_epoch)
        task.train()
        for batch_rows in shuffled[state.step % steps_per_epoch :]:
            progress = (state.step + 0.5) / (steps_per_epoch * schedule.epochs)
            optimizer.param_groups[0]["lr"] = schedule.learning_rate_at(progress)
            seed = schedule.seed_at(state.step)
            with seeded(seed, device), torch.enable_grad():
                local_rows = batch_rows[distributed.rank() :: processes]
                # Each process augments in its own way, but all must make the same draws in `after_step`.
                local_seed = seed + 40_503_001 * distributed.rank()
                with seeded(local_seed, device) if processes > 1 else nullcontext():
                    task(schedule.augmentation(data.batch(local_rows, device)), progress).backward()
                distributed.average_gradients_and_buffers(task, len(local_rows) / len(batch_rows))
                nn.utils.clip_grad_norm_(task.parameters(), MAX_GRADIENT_NORM)
                optimizer.step()
                optimizer.zero_grad()
                state.step += 1
                task.after_step(state.step)

            epoch_is_over = state.step % steps_per_epoch == 0
            if epoch_is_over and (schedule.epochs - 1 - epoch) % validate_every:
                state.history.append(None)
            elif epoch_is_over:
                metrics = _end_epoch(task, data.batches(validation_rows, device), state, output)
                bars.say(f"Epoch {epoch + 1} of {schedule.epochs}: {task.describe(metrics)}")
            state.seconds = time.perf_counter() - started_at
            if epoch_is_over or time.perf_counter() - saved_at > SECONDS_BETWEEN_CHECKPOINTS:
                # Always in one mode, since a layer may merge its weights as it changes mode.
                save_checkpoint(output, task.eval(), optimizer, state)
                task.train()
                saved_at = time.perf_counter()
            show(len(rows) * state.step / steps_per_epoch)
    task.eval().network.load_state_dict(state.kept_weights)
    return asdict(schedule) | {
        "images": len(data),
        "seconds": round(state.seconds, 1),
        "kept_epoch": state.kept_epoch,
        "held_out": state.history,
    }


def kept_metrics(record: dict[str, Any]) -> Metrics:
    """The validation metrics of the epoch whose weights were kept."""
    return dict(record["held_out"][record["kept_epoch"] - 1])


@torch.no_grad()
def _end_epoch(task: Task, validation: Iterable[Batch], state: LoopState, output: Output) -> Metrics:
    """Validate, and keep the weights if no earlier epoch did better."""
    if not torch.stack([weight.isfinite().all() for weight in task.parameters()]).all():
        output.checkpoint.unlink(missing_ok=True)
        raise InputError("Training diverged: some weights are NaN or infinite. Lower the learning rate.")
    state.history.append(metrics := task.eval().validate(validation))
    if metrics["merit"] == max(each["merit"] for each in state.history if each):
        state.kept_epoch = len(state.history)
        weights = task.network.state_dict()
        state.kept_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
    return metrics
