"""A pretend accelerator: tensors that say they are on torch's meta device, and keep their values on the CPU.

Like a GPU's, they do not mix with CPU tensors, and do not turn into NumPy arrays.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # Dispatch modes load it, which must happen before torch is patched.
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from fewpixels.classifier import prepared

DEVICE = torch.device("meta")


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        form = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        remote = cls._make_wrapper_subclass(cls, values.shape, device=DEVICE, **form)
        remote.content = values
        return remote

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise RuntimeError("The pretend accelerator has gone.")

    def tolist(self):
        return self.content.tolist()


class _Rules(TorchDispatchMode):
    def __init__(self, lacking):
        super().__init__()
        self.lacking = lacking

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        remote, asked = any(isinstance(each, Remote) for each in tensors), kwargs.get("device")
        if not remote and asked != DEVICE:
            return operator(*args, **kwargs)
        if name in self.lacking:
            raise NotImplementedError(f"The operator {name} is not implemented for this device.")
        # Only a copy crosses over, or an index into a tensor that is there.
        local = [each for each in tensors if each.ndim and not isinstance(each, Remote)]
        indices = tree_leaves(args[1]) if name.strip("_").startswith("index") and tensors[0].is_meta else []
        if name not in ("copy_", "_to_copy") and any(
            all(each is not one for one in indices) for each in local
        ):
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}.")
        plain, options = tree_map_only(Remote, lambda each: each.content, (args, kwargs))
        output = operator(*plain, **options | ({"device": "cpu"} if asked else {}))
        if asked not in (None, DEVICE) or (name == "copy_" and not args[0].is_meta):
            return output
        output = tree_map_only(torch.Tensor, Remote, output)
        return return_and_correct_aliasing(operator, args, kwargs, output) if remote and not asked else output


class _Literals(TorchFunctionMode):
    """torch would not keep the numbers of a new tensor on the meta device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device"):
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if function is torch.Tensor.__setitem__ and args[0].is_meta and not torch.is_tensor(args[2]):
            return function(*args[:2], torch.tensor(args[2], dtype=args[0].dtype).to(DEVICE))
        return function(*args, **kwargs)


@contextmanager
def accelerator(lacking=()):
    """Within it, the device "auto" is the pretend one. It has none of the operators in `lacking`."""
    generators = SimpleNamespace(get_rng_state=lambda _: torch.zeros(1), set_rng_state=lambda *_: None)
    autocast, generator = torch.autocast, torch.Generator
    with ExitStack() as stack:
        for patch in (
            mock.patch.object(prepared, "best_device", lambda: "meta"),
            mock.patch("torch.get_device_module", lambda _: generators),
            mock.patch("torch.Generator", lambda _="cpu": generator()),
            mock.patch("torch.autocast", lambda _, *rest, **more: autocast("cpu", *rest, **more)),
            _Rules(lacking),
            _Literals(),
        ):
            stack.enter_context(patch)
        yield
