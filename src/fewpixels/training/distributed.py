"""Data-parallel training under `accelerate launch`. In a single process, none of this does anything."""

import os
from typing import TypeVar

import torch
from torch import Tensor, distributed, nn

from fewpixels.core.errors import InputError

Device = TypeVar("Device", bound=str | torch.device | None)


def world_size() -> int:
    # Other launchers set WORLD_SIZE too, for jobs that are not one training.
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def is_main_process() -> bool:
    """Only the main process writes and prints."""
    return rank() == 0


def initialise(device: Device) -> Device | str:
    """Join the process group, and return the device to train on. "cuda" then means this process's GPU."""
    if world_size() == 1:
        return device
    from accelerate import PartialState

    if ":" in str(device):
        raise InputError(
            f"Each of the {world_size()} processes takes a GPU of its own, so give cuda, not {device}."
        )
    on_cpu = str(device) == "cpu" or not torch.cuda.is_available()
    PartialState(cpu=on_cpu)
    return "cpu" if on_cpu else "cuda"


def barrier() -> None:
    if world_size() > 1:
        distributed.barrier()


@torch.no_grad()
def broadcast_state(task: nn.Module) -> None:
    if world_size() > 1:
        for tensor in task.state_dict().values():
            distributed.broadcast(contiguous := tensor.contiguous(), 0)
            tensor.copy_(contiguous)


@torch.no_grad()
def average_gradients_and_buffers(task: nn.Module, share: float) -> None:
    """`share` is the part of the step's images that this process has seen.

    DistributedDataParallel would take the main process's buffers, but a generator's loss weights are
    buffers, and must follow the whole batch.
    """
    if world_size() == 1:
        return
    gradients = []
    for weight in task.parameters():
        if weight.requires_grad:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
    _weighted_all_reduce(gradients, share, torch.float32)
    # In float64, a buffer that is the same everywhere stays exactly so.
    buffers = [buffer for buffer in task.buffers() if buffer.is_floating_point()]
    _weighted_all_reduce(buffers, share, torch.float64)


def _weighted_all_reduce(tensors: list[Tensor], share: float, dtype: torch.dtype) -> None:
    if tensors:
        flat = torch.cat([tensor.flatten().to(dtype) for tensor in tensors]).mul_(share)
        distributed.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))
