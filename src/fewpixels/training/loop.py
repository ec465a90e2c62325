"""The one training loop. A step depends only on the seed and its number, so a resumed run ends the same."""

import math
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from fewpixels.classifier.isolation import seeded
from fewpixels.core.batch import Batch
from fewpixels.core.errors import InputError, whole_number
from fewpixels.core.progress import Bars
from fewpixels.training import distributed
from fewpixels.training.augmentation import Augmentation
from fewpixels.training.examples import Examples
from fewpixels.training.output import Output

SECONDS_BETWEEN_CHECKPOINTS = 30
WARM_UP = 0.15
LONGEST_GRADIENT = 5.0


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    learning_rate: float
    augmentation: Augmentation
    seed: int
    anneal: bool = True
    """Warm up, and then fall to zero along a cosine."""
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        for name, least in (("epochs", 1), ("batch_size", 2), ("seed", 0)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        if not isinstance(self.learning_rate, Real) or not 0 < self.learning_rate < math.inf:
            raise InputError(f"learning_rate must be a number above 0, not {self.learning_rate!r}.")

    def rate(self, progress: float) -> float:
        if not self.anneal:
            return self.learning_rate
        falling = (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2
        return self.learning_rate * (progress / WARM_UP if progress < WARM_UP else falling)


class Task(nn.Module):
    """What is trained. Whatever else must survive a restart goes in its buffers."""

    network: nn.Module

    def forward(self, batch: Batch, progress: float) -> Tensor:
        """The loss of one augmented batch."""
        raise NotImplementedError

    def validate(self, examples: Examples, rows: Tensor, device: torch.device) -> dict[str, Any]:
        """Figures on held-out images. The last epoch with the highest `merit` is kept."""
        raise NotImplementedError

    def describe(self, figures: dict[str, Any]) -> str:
        raise NotImplementedError

    def after_step(self, step: int) -> None:
        """Counted from 1."""


@dataclass
class Record:
    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)
    """The held-out figures of each epoch."""
    kept_epoch: int = 0
    """Counted from 1."""


def fit(
    task: Task,
    examples: Examples,
    schedule: Schedule,
    device: torch.device,
    output: Output,
    bars: Bars,
    checked: Tensor | None = None,
) -> Record:
    """Leaves the kept epoch's weights in `task.network`. `checked` narrows the held-out rows."""
    task.to(device)
    optimizer = torch.optim.AdamW(
        [weight for weight in task.parameters() if weight.requires_grad],
        weight_decay=schedule.weight_decay,
        fused=True,
    )
    record, kept = _resume(task.eval(), optimizer, output)
    distributed.start_alike(task)

    rows, held_out = examples.split(schedule.seed)
    # Equal batches: batch norm fails on a last one with a single image.
    per_epoch = max(1, len(rows) // schedule.batch_size)
    steps = per_epoch * schedule.epochs
    if distributed.size() > 1 and len(rows) // per_epoch < 2 * distributed.size():
        raise InputError(
            f"{distributed.size()} processes share each batch, so it needs at least "
            f"{2 * distributed.size()} images. Raise --batch-size."
        )
    show = bars.add("Training", len(rows) * schedule.epochs, len(rows) * record.step // per_epoch)
    began, saved = time.perf_counter() - record.seconds, time.perf_counter()
    for epoch in range(record.step // per_epoch, schedule.epochs):
        with seeded(_seed_of(schedule, -1 - epoch), torch.device("cpu")):
            order = rows[torch.randperm(len(rows))].tensor_split(per_epoch)
        task.train()
        for part in order[record.step % per_epoch :]:
            progress = (record.step + 0.5) / steps
            for group in optimizer.param_groups:
                group["lr"] = schedule.rate(progress)
            with seeded(_seed_of(schedule, record.step), device), torch.enable_grad():
                own = distributed.share_of(part)
                with _own_draws(schedule, record.step, device):
                    task(schedule.augmentation(examples.batch(own, device)), progress).backward()
                distributed.average(task, len(own) / len(part))
                nn.utils.clip_grad_norm_(task.parameters(), LONGEST_GRADIENT)
                optimizer.step()
                optimizer.zero_grad()
                record.step += 1
                task.after_step(record.step)
            if record.step % per_epoch == 0:
                kept = (
                    _end_epoch(
                        task, examples, held_out if checked is None else checked, device, record, output
                    )
                    or kept
                )
                bars.say(f"Epoch {epoch + 1} of {schedule.epochs}: {task.describe(record.history[-1])}")
            record.seconds = time.perf_counter() - began
            if record.step % per_epoch == 0 or time.perf_counter() - saved > SECONDS_BETWEEN_CHECKPOINTS:
                # Always in one mode, since a layer may merge its weights as it changes mode.
                output.save_progress(_progress_of(task.eval(), optimizer, kept), vars(record))
                task.train()
                saved = time.perf_counter()
            show(len(rows) * record.step / per_epoch)
    task.eval().network.load_state_dict(kept)
    return record


def _seed_of(schedule: Schedule, step: int) -> int:
    return schedule.seed * 2_654_435_761 + step


def _own_draws(schedule: Schedule, step: int, device: torch.device) -> AbstractContextManager[None]:
    """Each process augments in its own way, but all must make the same draws after the step."""
    if distributed.size() == 1:
        return nullcontext()
    return seeded(_seed_of(schedule, step) + 40_503_001 * distributed.rank(), device)


@torch.no_grad()
def _end_epoch(
    task: Task, examples: Examples, rows: Tensor, device: torch.device, record: Record, output: Output
) -> dict[str, Tensor] | None:
    """The weights, if they are the ones to keep so far."""
    if not torch.stack([weight.isfinite().all() for weight in task.parameters()]).all():
        output.checkpoint.unlink(missing_ok=True)
        raise InputError("Training diverged: some weights are NaN or infinite. Lower the learning rate.")
    task.eval()
    record.history.append(task.validate(examples, rows, device))
    if record.history[-1]["merit"] < max(figures["merit"] for figures in record.history):
        return None
    record.kept_epoch = len(record.history)
    return {name: tensor.to("cpu", copy=True) for name, tensor in task.network.state_dict().items()}


def _progress_of(task: Task, optimizer: torch.optim.Optimizer, kept: dict[str, Tensor]) -> dict[str, Tensor]:
    groups = {"task": task.state_dict(), "kept": kept, **optimizer.state_dict()["state"]}
    return {f"{group}/{name}": tensor for group, state in groups.items() for name, tensor in state.items()}


def _resume(task: Task, optimizer: torch.optim.Optimizer, output: Output) -> tuple[Record, dict[str, Tensor]]:
    if (stored := output.load_progress()) is None:
        return Record(), {}
    groups: dict[str, dict[str, Tensor]] = {"kept": {}}
    for key, tensor in stored[0].items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    task.load_state_dict(groups["task"])
    moments = {int(group): state for group, state in groups.items() if group.isdigit()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    for weight, state in optimizer.state.items():
        # The fused step walks through memory, so each moment must be laid out like its weight.
        state |= {name: torch.empty_like(weight).copy_(state[name]) for name in ("exp_avg", "exp_avg_sq")}
    return Record(**stored[1]), groups["kept"]
