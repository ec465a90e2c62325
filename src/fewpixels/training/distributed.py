"""The processes of one training under `accelerate launch`. Without it, the team is this process alone."""

import os
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, distributed, nn

from fewpixels.core.errors import InputError

Device = TypeVar("Device", bound=str | torch.device | None)


def size() -> int:
    """Other launchers set WORLD_SIZE too, for jobs that are not one training."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if size() > 1 else 0


def leads() -> bool:
    """Only the first process writes and prints."""
    return rank() == 0


def join(device: Device) -> Device | str:
    """The device to train on. In a team, "cuda" means this process's own GPU from here on."""
    if size() == 1:
        return device
    from accelerate import PartialState

    if ":" in str(device):
        raise InputError(
            f"Each of the {size()} processes takes a GPU of its own, so give cuda, not {device}."
        )
    on_cpu = str(device) == "cpu" or not torch.cuda.is_available()
    PartialState(cpu=on_cpu)
    return "cpu" if on_cpu else "cuda"


def meet() -> None:
    if size() > 1:
        distributed.barrier()


def share_of(rows: Tensor) -> Tensor:
    return rows[rank() :: size()]


@torch.no_grad()
def start_alike(task: nn.Module) -> None:
    if size() > 1:
        for tensor in task.state_dict().values():
            distributed.broadcast(dense := tensor.contiguous(), 0)
            tensor.copy_(dense)


@torch.no_grad()
def average(task: nn.Module, share: float) -> None:
    """Combine a step's gradients and buffers, of which this process has seen `share` of the images.

    DistributedDataParallel would take the first process's buffers, but a generator's steering lives in them
    and must follow the whole batch.
    """
    if size() == 1:
        return
    weights = [weight for weight in task.parameters() if weight.requires_grad]
    for weight in weights:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    _add_up((weight.grad for weight in weights if weight.grad is not None), share, torch.float32)
    # In float64, a buffer that is the same everywhere stays exactly so.
    _add_up((buffer for buffer in task.buffers() if buffer.is_floating_point()), share, torch.float64)


def _add_up(tensors: Iterable[Tensor], share: float, dtype: torch.dtype) -> None:
    if parts := list(tensors):
        distributed.all_reduce(flat := torch.cat([part.flatten().to(dtype) for part in parts]).mul_(share))
        for part, total in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
            part.copy_(total.view(part.shape))
