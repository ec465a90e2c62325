"""Telling whether two models are the same where their weights are, as after a change to a filter's code."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fewpixels.classifier.gradients.smoothing import uncompiled
from fewpixels.classifier.isolation import seeded
from fewpixels.core.code_hash import hash_of_code
from fewpixels.core.files import hash_of
from fewpixels.core.randomness import image_keys, uniform

SPECKLED_IMAGES = 10
SPECKS = 64
# After these, Python or NumPy may act on a tensor's values where torch does not see it.
_EXPORTS = {"__array__", "numpy", "tolist"}
_READS = {"__bool__", "__float__", "__int__", "item", *_EXPORTS}


def hostile_images(clean: Tensor) -> Tensor:
    """One image with ever larger specks, and two of noise. A filter that clean images pass shows on these."""
    where, sign, size, *noise = uniform(image_keys(clean[None], 1), 5, *clean.shape)[0].to(clean.dtype)
    specks = (sign - 0.5).sign() * (1 - size / 4) * (where < min(0.1, SPECKS / clean.numel()))
    reach = torch.linspace(0.1, 1, SPECKLED_IMAGES).to(clean).view(-1, 1, 1, 1)
    return torch.cat([(clean + reach * specks).clamp(0, 1), torch.stack(noise)])


def hash_of_operations(
    call: Callable[[Tensor], Tensor],
    model: object,
    shape: Sequence[int],
    device: torch.device,
    weights: list[Tensor],
) -> str | None:
    """Of every torch operation that the output depends on, with its constants. None if they do not repeat.

    It is exact where logits are only close, and is the same on any device. `weights` are left out. For the
    steps of `model` that torch does not show, in NumPy or TorchScript, it takes their code and attributes.
    """
    ramp = torch.linspace(0, 1, torch.Size(shape).numel(), device=device).view(1, *shape)
    ignored = {weight.data_ptr() for weight in weights if weight.layout == torch.strided}
    hashes = []
    # The first call only shows which tensors are constants.
    earlier: dict[int, Tensor] = {}
    for _ in range(3):
        images = ramp.clone()
        with seeded(0, device), uncompiled(), _Operations(earlier, ignored) as operations:
            output = call(images)
        hashes.append(_digest((operations.name(output), operations.reads)))
        earlier = operations.sources
    if hashes[1] != hashes[2]:
        return None
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    scripts = [_script(each) for each in modules if isinstance(each, torch.jit.ScriptModule)]
    hidden = hash_of_code(model, *modules, libraries=False) if operations.left_torch else None
    return _digest((hashes[1], scripts, hidden))


def _script(module: torch.jit.ScriptModule) -> tuple[str, list[Any]]:
    # The numbers in its type names depend on what else the process has compiled.
    code = re.sub(r"___torch_mangle_\d+\.", "", module.code if hasattr(module, "forward") else "")
    attributes = (getattr(module, name, None) for name in re.findall(r"self\.(\w+)", code))
    return code, [each for each in attributes if isinstance(each, int | float)]


class _Operations(TorchFunctionMode):
    """Names each tensor after the operation that made it, and the names of its arguments."""

    def __init__(self, earlier: dict[int, Tensor], ignored: set[int]) -> None:
        super().__init__()
        self.sources: dict[int, Tensor] = {}
        """Tensors that no operation made. One that an earlier call used too is a constant of the model."""
        self.reads: list[str] = []
        self.left_torch = False
        self._earlier, self._ignored = earlier, ignored
        # Each is held, so that no other tensor gets its id.
        self._made: dict[int, tuple[Tensor, str]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = getattr(func, "__name__", "")
        name = _digest((operation, self.name(args), self.name(sorted((kwargs or {}).items()))))
        output = func(*args, **(kwargs or {}))
        if operation in _READS:
            self.reads.append(name)
            self.left_torch |= operation in _EXPORTS
        made = list(output) if isinstance(output, tuple | list) else [output]
        in_place = args and operation.endswith("_") and (output is args[0] or operation == "__setitem__")
        if in_place and isinstance(args[0], Tensor):
            made += [args[0], getattr(args[0], "_base", None)]
        for place, tensor in enumerate(made):
            if isinstance(tensor, Tensor):
                self._made[id(tensor)] = tensor, f"{name}{place}"
        return output

    def name(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) in self._made:
                return self._made[id(value)][1]
            self.sources[id(value)] = value
            constant = id(value) in self._earlier and value.layout == torch.strided
            return hash_of([value]) if constant and value.data_ptr() not in self._ignored else "tensor"
        if isinstance(value, tuple | list):
            return [self.name(each) for each in value]
        if isinstance(value, float):
            return f"{value:.6g}"
        return repr(value) if isinstance(value, int | str | slice) else None


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
