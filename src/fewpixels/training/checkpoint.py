"""Saving an unfinished training beside its model file, and resuming from there."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fewpixels import __version__
from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.files import checksum, read_tensors, write_tensors
from fewpixels.training import distributed
from fewpixels.training.output import Output


@dataclass
class LoopState:
    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, Any] | None] = field(default_factory=list)
    """The validation metrics of each epoch, or None where it was not validated."""
    kept_epoch: int = 0
    """The best so far, counted from 1."""
    kept_weights: dict[str, Tensor] = field(default_factory=dict)


def save_checkpoint(output: Output, task: nn.Module, optimizer: Optimizer, state: LoopState) -> None:
    if not distributed.is_main_process():
        return
    notes = {"identity": output.identity, "version": __version__, **vars(state)}
    # The optimizer adds a group for each parameter, named by its number.
    groups = {"task": task.state_dict(), "kept": notes.pop("kept_weights"), **optimizer.state_dict()["state"]}
    tensors = {f"{group}/{name}": tensor for group in groups for name, tensor in groups[group].items()}
    write_tensors(output.checkpoint, tensors, "notes", json.dumps(notes))


def resume(output: Output, task: nn.Module, optimizer: Optimizer) -> LoopState:
    """Load the checkpoint into `task` and `optimizer`, if there is one."""
    if not output.checkpoint.exists():
        return LoopState()
    with as_input_error(f"{output.checkpoint} is damaged. Delete it to start again"):
        tensors, metadata = read_tensors(output.checkpoint)
        notes = json.loads(metadata["notes"])
        if checksum(metadata["notes"], tensors) != metadata["sha256"]:
            raise ValueError("wrong checksum")
    if (notes.pop("identity"), notes.pop("version")) != (output.identity, __version__):
        raise InputError(
            f"{output.checkpoint} is from a training with other settings, data or version. Repeat that "
            "command to finish it, choose another file, or delete it."
        )
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups[group][name] = tensor
    task.load_state_dict(groups["task"])
    adam_state = {int(group): groups[group] for group in groups if group.isdigit()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": adam_state})
    for weight, moments in optimizer.state.items():
        # The fused step walks through memory, so each moment must be laid out like its weight.
        for name in moments.keys() - {"step"}:
            moments[name] = torch.empty_like(weight).copy_(moments[name])
    return LoopState(**notes, kept_weights=groups["kept"])
