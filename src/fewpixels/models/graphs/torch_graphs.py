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
from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.models.graphs.relocating import for_the_cpu
from fewpixels.models.graphs.signatures import MAX_FIXED_BATCH, check_one_input, read_input
from fewpixels.models.model import Network

# For each operator that training mode changes: the places of its `training` flag, and of the argument
# without which that flag does nothing (the running mean, or the rate of dropout).
_TRAINING_OPERATORS = {"aten::batch_norm": (5, 3), "aten::dropout": (2, 1), "aten::feature_dropout": (2, 1)}


def from_torchscript(path: Path) -> Network:
    with as_input_error(f"{path} cannot be loaded as TorchScript"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.load` is deprecated")
        content, members = for_the_cpu(path)
        options = {}
        is_traced = any("/traced_inputs/" in member for member in members)
        if is_traced and "_restore_shapes" in inspect.signature(torch.jit.load).parameters:
            options["_restore_shapes"] = True
        module = torch.jit.load(content, map_location="cpu", **options).eval()
        _self, *arguments = module.forward.schema.arguments
    check_one_input(path, [argument.name for argument in arguments if not argument.has_default_value()])
    graph = module.inlined_graph
    for node in graph.nodes():
        if node.kind() in _TRAINING_OPERATORS:
            # A constant shows as its value, and a flag that eval() sets as None.
            values = [
                "tensor" if str(value.type()) == "Tensor" else value.toIValue() for value in node.inputs()
            ]
            _check_mode(path, node.kind(), values)

    example = list(module.graph.inputs())[1].type()
    if isinstance(example, torch.TensorType) and (shape := example.sizes()):
        fixed, preprocessing = read_input(path, shape, example.dtype() or torch.float32)
    else:
        # A scripted or frozen model declares no input.
        # A constant reshape may be of something else than the batch, so 1 is always tried.
        dtype, batches = _dtype_of_weights(module), sorted({1, _batch_in_code(module, graph)})
        fixed = [Signature(layout, dtype, batch, batch) for batch in batches for layout in ("NCHW", "NHWC")]
        preprocessing = Preprocessing()
    # TorchScript does not say whether its batch size is fixed, and it seldom is.
    free = dict.fromkeys(replace(signature, least=1, most=None) for signature in fixed)
    return _network(path, module, [*free, *fixed], preprocessing)


def _dtype_of_weights(module: torch.jit.ScriptModule) -> torch.dtype:
    # A frozen model holds its weights as constants.
    constants = (node.output().toIValue() for node in module.graph.nodes() if node.kind() == "prim::Constant")
    matrices = [value for value in constants if isinstance(value, Tensor) and value.ndim > 1]
    weights = [weight for weight in (*module.parameters(), *matrices) if weight.is_floating_point()]
    return max(weights, key=Tensor.numel).dtype if weights else torch.float32


def _batch_in_code(module: torch.jit.ScriptModule, graph: torch.Graph) -> int:
    """The 8 of a last `x.view(8, -1)` or `x.reshape(self.batch_size, -1)`; or else 1."""

    def constant(value: torch.Value) -> Any:
        node = value.node()
        if node.kind() == "prim::Param":
            return module
        if node.kind() == "prim::GetAttr":
            return getattr(constant(node.input()), node.s("name"), None)
        if node.kind() == "prim::ListConstruct":
            return [constant(item) for item in node.inputs()]
        return value.toIValue()

    for node in reversed(list(graph.nodes())):
        if node.kind() in ("aten::view", "aten::reshape"):
            match constant(node.inputsAt(1)):
                case [int(batch), *_] if 1 < batch <= MAX_FIXED_BATCH:
                    return batch
    return 1


def from_exported(path: Path) -> Network:
    with as_input_error(f"{path} cannot be loaded by torch {torch.__version__}"):
        program = torch.export.load(for_the_cpu(path)[0])
        module = program.module()
    for node in program.graph.nodes:
        # From a name such as aten.dropout_.default.
        operator = "::".join(str(node.target).split(".")[:2]).rstrip("_")
        if operator in _TRAINING_OPERATORS:
            _check_mode(path, operator, node.args)
    names = program.graph_signature.user_inputs
    check_one_input(path, names)
    (example,) = (node.meta["val"] for node in program.graph.nodes if node.name in names)
    shape = [side if isinstance(side, int) else None for side in example.shape]
    signatures, preprocessing = read_input(path, shape, example.dtype)
    if shape[0] is None and (allowed := program.range_constraints.get(example.shape[0].node.expr)):
        least = max(1, int(allowed.lower))
        most = int(allowed.upper) if allowed.upper < 2**31 else None
        signatures = [replace(signature, least=least, most=most) for signature in signatures]
    _, keywords = program.call_spec.in_spec.unflatten([None])
    if keywords:
        (keyword,) = keywords
        return _network(path, lambda images: module.forward(**{keyword: images}), signatures, preprocessing)
    return _network(path, module, signatures, preprocessing)


def _network(path: Path, module: Any, signatures: list[Signature], preprocessing: Preprocessing) -> Network:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    call = getattr(module, "forward", module)
    scripted = isinstance(module, torch.jit.ScriptModule)
    graph = Packaged(lambda images: call(images), signatures, digest, scripted=scripted)
    return Network(graph, preprocessing, declared=True)


def _check_mode(path: Path, operator: str, arguments: Sequence[Any]) -> None:
    flag, needed = _TRAINING_OPERATORS[operator]
    if arguments[flag] is True and arguments[needed] not in (None, 0):
        raise InputError(
            f"{path} was saved in training mode, with dropout or batch statistics built in, so its figures "
            "would not be those of the deployed model. Call model.eval(), and save it again."
        )
