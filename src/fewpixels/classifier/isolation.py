"""Borrow the caller's model and random generators, and hand them back as they were."""

import copy
import pickle
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_Copy = tuple[nn.Module, str, Tensor, Tensor]
"""A tensor's owner and name, the tensor, and its values as they were."""


class Borrowed:
    """The modules behind a classifier, held in evaluation mode until `give_back`."""

    def __init__(self, model: object) -> None:
        self.roots: list[nn.Module] = []
        self._switched: list[nn.Module] = []
        self._modes: dict[nn.Module, bool] = {}
        self._weights: list[_Copy] = []
        self._attributes: list[_Copy] = []
        self._optimisers: list[tuple[Optimizer, dict[str, Any]]] = []
        owner = getattr(model, "__self__", model)
        if isinstance(owner, nn.Module):
            self._take(owner)

    @property
    def was_training(self) -> bool:
        return any(mode and depends_on_mode(module) for module, mode in self._modes.items())

    def tensors(self) -> list[Tensor]:
        """Weights and buffers, in a fixed order."""
        values = (value for root in self.roots for value in root.state_dict().values())
        return [value for value in values if isinstance(value, Tensor)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Also take each module that runs inside this block, since a plain function hides its own."""
        thread = threading.get_ident()

        def take(module: nn.Module, _: Any) -> None:
            if module not in self._modes and threading.get_ident() == thread:
                self._take(module)

        with nn.modules.module.register_module_forward_pre_hook(take):
            yield

    def _take(self, root: nn.Module) -> None:
        self.roots.append(root)
        new = [module for module in root.modules() if module not in self._modes]
        self._modes |= {module: getattr(module, "training", False) for module in new}
        if any(self._modes[module] for module in root.modules()):
            # A module from torch.export has its mode built in, and refuses.
            with suppress(NotImplementedError):
                root.eval()
                self._switched.append(root)
        # Only now, since a layer may merge its weights as it changes mode.
        for module in new:
            own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            self._weights += _copies(module, own)
            self._attributes += _copies(module, vars(module).items())
            held = (each for each in vars(module).values() if isinstance(each, Optimizer))
            self._optimisers += [(each, copy.deepcopy(each.state_dict())) for each in held]

    def restore(self) -> bool:
        """Undo what the model has done to its own state. Returns whether it had changed weights or buffers.

        Other tensors do not count, since many models keep their last activations.
        """
        _put_back(self._attributes)
        for optimiser, state in self._optimisers:
            optimiser.load_state_dict(copy.deepcopy(state))
        return _put_back(self._weights)

    def give_back(self) -> None:
        self.restore()
        # Through train(), which a model may override, and then flag by flag for mixed modes.
        for root in self._switched:
            root.train(self._modes[root])
        for module, mode in self._modes.items():
            if getattr(module, "training", False) != mode:
                module.training = mode


def depends_on_mode(layer: nn.Module) -> bool:
    """Dropout, and the normalisations that can keep running statistics."""
    return isinstance(layer, (*_DROPOUTS, nn.RReLU)) or hasattr(layer, "track_running_stats")


def _copies(module: nn.Module, members: Iterable[tuple[str, Any]]) -> list[_Copy]:
    return [
        (module, name, tensor, tensor.detach().clone())
        for name, tensor in members
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
    ]


def _put_back(copies: list[_Copy]) -> bool:
    changed = False
    for module, name, tensor, saved in copies:
        if getattr(module, name, None) is not tensor:
            setattr(module, name, tensor)
            changed = True
        if not _same(tensor, saved):
            # In place, for whoever else holds it, and past autograd, which may not be done with it.
            tensor.data = tensor.data.copy_(saved) if tensor.shape == saved.shape else saved.clone()
            changed = True
    return changed


def _same(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, it finds NaN equal to itself, and takes sparse tensors."""
    first, second = first.detach().to_dense(), second.to_dense()
    if torch.equal(first, second):
        return True
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)


def _generators(device: torch.device) -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    pairs: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
        (random.getstate, random.setstate),
        (np.random.get_state, np.random.set_state),
        (torch.get_rng_state, torch.set_rng_state),
    ]
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        pairs.append(
            (lambda: backend.get_rng_state(device), lambda state: backend.set_rng_state(state, device))
        )
    return pairs


def generator_states(device: torch.device) -> bytes:
    """Changes whenever a number is drawn from a global generator."""
    states = [get() for get, _ in _generators(device)]
    return pickle.dumps([state.numpy() if isinstance(state, Tensor) else state for state in states])


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Make a model that draws random numbers repeat, and restore the global generators afterwards."""
    saved = [(put, get()) for get, put in _generators(device)]
    cudnn = torch.backends.cudnn
    flags = cudnn.benchmark, cudnn.deterministic
    try:
        cudnn.benchmark, cudnn.deterministic = False, True
        seed %= 2**32
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = flags
        for put, state in saved:
            put(state)
