"""torch's private names, each with what holds if a release drops it: slower perhaps, but never wrong."""

import torch
from torch import nn

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")


def may_have_hooks(model: nn.Module) -> bool:
    return any(getattr(module, name, True) for module in model.modules() for name in _HOOKS)


def cpu_has_bfloat16() -> bool:
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
