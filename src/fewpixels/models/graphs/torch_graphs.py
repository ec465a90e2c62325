"""TorchScript and torch.export files. Loading either can run code."""

import hashlib
import inspect
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewpixels.classifier.graphs.packaged import Packaged, Signature
from fewpixels.core.errors import InputError, blamed_on
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.models.graphs.relocating import for_the_cpu
from fewpixels.models.graphs.signatures import read_input
from fewpixels.models.model import Network

# A scripted model does not declare its input, so these are tried.
_USUAL_BATCHES = (1, 2, 4, 8, 16, 32, 64)
# The places of the `training` flag, and of the argument without which it changes nothing.
_TRAINING_STEPS = {"aten::batch_norm": (5, 3), "aten::dropout": (2, 1), "aten::feature_dropout": (2, 1)}


def from_torchscript(path: Path) -> Network:
    with blamed_on(f"{path} cannot be loaded as TorchScript"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.load` is deprecated")
        content, names = for_the_cpu(path)
        # Without the traced input's shape, the usual ones are tried.
        shaped = "_restore_shapes" in inspect.signature(torch.jit.load).parameters
        more = (
            {"_restore_shapes": True} if shaped and any("/traced_inputs/" in name for name in names) else {}
        )
        module = torch.jit.load(content, map_location="cpu", **more).eval()
        inputs = [each for each in module.forward.schema.arguments[1:] if not each.has_default_value()]
        _check_count(path, len(inputs))
        traced = list(module.graph.inputs())[1].type()
        for node in module.inlined_graph.nodes():
            if node.kind() in _TRAINING_STEPS:
                # A constant shows as its value, and a tensor or a flag that eval() sets as None.
                given = [
                    each.toIValue() if str(each.type()) != "Tensor" else "tensor" for each in node.inputs()
                ]
                _check_mode(path, node.kind(), given)
    if isinstance(traced, torch.TensorType) and traced.sizes():
        fixed, steps = read_input(path, traced.sizes() or (), traced.dtype() or torch.float32)
        signatures = [replace(fixed[0], least=1, most=None), *fixed]
    else:
        weights = [weight for weight in module.parameters() if weight.is_floating_point()]
        # A frozen model holds its weights as constants.
        constants = (
            node.output().toIValue() for node in module.graph.nodes() if node.kind() == "prim::Constant"
        )
        weights += [
            each
            for each in constants
            if isinstance(each, Tensor) and each.is_floating_point() and each.ndim > 1
        ]
        dtype, steps = max(weights, key=Tensor.numel).dtype if weights else torch.float32, Preprocessing()
        signatures = [
            Signature(layout, dtype, batch or 1, batch)
            for batch in (None, *_USUAL_BATCHES)
            for layout in ("NCHW", "NHWC")
        ]
    return _network(path, module, signatures, steps)


def from_exported(path: Path) -> Network:
    with blamed_on(f"{path} cannot be loaded by torch {torch.__version__}"):
        program = torch.export.load(for_the_cpu(path)[0])
        module = program.module()
    for node in program.graph.nodes:
        # Such as aten.dropout_.default.
        if (step := "::".join(str(node.target).split(".")[:2]).rstrip("_")) in _TRAINING_STEPS:
            _check_mode(path, step, node.args)
    names = program.graph_signature.user_inputs
    _check_count(path, len(names))
    (example,) = (node.meta["val"] for node in program.graph.nodes if node.name in names)
    shape = [side if isinstance(side, int) else None for side in example.shape]
    signatures, steps = read_input(path, shape, example.dtype)
    if shape[0] is None and (allowed := program.range_constraints.get(example.shape[0].node.expr)):
        most = int(allowed.upper) if allowed.upper < 2**31 else None
        signatures = [replace(each, least=max(1, int(allowed.lower)), most=most) for each in signatures]
    by_name = list(program.call_spec.in_spec.unflatten([None])[1])
    if by_name:
        return _network(path, lambda images: module.forward(**{by_name[0]: images}), signatures, steps)
    return _network(path, module, signatures, steps)


def _network(path: Path, module: Any, signatures: list[Signature], steps: Preprocessing) -> Network:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    call = getattr(module, "forward", module)
    scripted = isinstance(module, torch.jit.ScriptModule)
    graph = Packaged(lambda images: call(images), signatures, digest, scripted=scripted)
    return Network(graph, steps, declared=True)


def _check_count(path: Path, inputs: int) -> None:
    if inputs != 1:
        raise InputError(f"{path} takes {inputs} inputs. A classifier takes one, the images.")


def _check_mode(path: Path, step: str, arguments: Sequence[Any]) -> None:
    flag, needed = _TRAINING_STEPS[step]
    if arguments[flag] is True and arguments[needed] not in (None, 0):
        raise InputError(
            f"{path} was saved in training mode, with dropout or batch statistics built in, so its figures "
            "would not be those of the deployed model. Call model.eval(), and save it again."
        )
