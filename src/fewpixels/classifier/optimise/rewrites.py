"""Rewrites of a traced copy of the model. Each leaves its function unchanged."""

import copy
import operator
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fewpixels.classifier.optimise import kernels


def rewritten(model: nn.Module, device: torch.device) -> fx.GraphModule:
    """Raises if the model cannot be traced, as with control flow that depends on the image."""
    traced = fx.symbolic_trace(nn.Sequential(model))
    rules = [_skip_identity, _fold_batch_norm]
    if device.type == "cpu":
        rules += [_fuse_shuffle, _pool_before_relu, _work_in_place, _keep_layout, _replace_stem]
    for rule in (*rules, _view_to_reshape):
        for node in list(traced.graph.nodes):
            if node.users:
                rule(traced, node)
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced


def _module(traced: fx.GraphModule, node: Any) -> Any:
    called = isinstance(node, fx.Node) and node.op == "call_module"
    return traced.get_submodule(str(node.target)) if called else None


def _sole_input(node: Any) -> fx.Node | None:
    """The node's first argument, if no other node reads it."""
    source = node.args[0] if isinstance(node, fx.Node) and node.args else None
    return source if isinstance(source, fx.Node) and len(source.users) == 1 else None


def _is_relu(traced: fx.GraphModule, node: fx.Node) -> bool:
    return type(_module(traced, node)) is nn.ReLU or node.target in (F.relu, torch.relu)


def _set_module(traced: fx.GraphModule, node: fx.Node, module: nn.Module) -> None:
    """A module of its own for each node, since the old one may be called elsewhere too."""
    node.target = f"optimised_{node.name}"
    traced.add_submodule(node.target, module)


def _remove(traced: fx.GraphModule, node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    traced.graph.erase_node(node)


def _skip_identity(traced: fx.GraphModule, node: fx.Node) -> None:
    if type(_module(traced, node)) in (nn.Identity, nn.Dropout) and isinstance(node.args[0], fx.Node):
        _remove(traced, node, node.args[0])


def _batch_norm_terms(traced: fx.GraphModule, node: fx.Node) -> tuple[Any, ...] | None:
    """Mean, variance, eps, scale and shift, of the module or of the function that timm's layers call."""
    if type(norm := _module(traced, node)) is nn.BatchNorm2d:
        return norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    if node.target is not F.batch_norm:
        return None
    names = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
    given: dict[str, Any] = {"eps": 1e-5, **dict(zip(names, node.args, strict=False)), **node.kwargs}
    terms = [given.get(name) for name in ("running_mean", "running_var", "eps", "weight", "bias")]
    if given.get("training") or any(isinstance(term, fx.Node) and term.op != "get_attr" for term in terms):
        return None
    return tuple(
        operator.attrgetter(str(term.target))(traced) if isinstance(term, fx.Node) else term for term in terms
    )


def _fold_batch_norm(traced: fx.GraphModule, node: fx.Node) -> None:
    terms = _batch_norm_terms(traced, node)
    if terms is None or terms[0] is None or not isinstance(source := node.args[0], fx.Node):
        return
    conv = _module(traced, source)
    # timm asserts the number of dimensions first, which does not read the values.
    readers = [user for user in source.users if user.target is not getattr or user.args[1] != "ndim"]
    if type(conv) is not nn.Conv2d or readers != [node]:
        return
    folded = copy.deepcopy(conv)
    folded.weight, folded.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *terms)
    _set_module(traced, source, folded)
    _remove(traced, node, source)


def _fuse_shuffle(traced: fx.GraphModule, node: fx.Node) -> None:
    """cat, view as two groups, transpose, contiguous, view."""
    chain: list[Any] = [node]
    for target in ("view", "contiguous", torch.transpose, "view"):
        if getattr(chain[-1], "target", None) != target:
            return
        chain.append(chain[-1].args[0])
    *_, transpose, split, join = chain
    if join.target is not torch.cat or transpose.args[1:] != (1, 2) or split.args[2:3] != (2,):
        return
    if len(join.args[0]) != 2 or any(len(link.users) != 1 for link in chain[1:-1]):
        return
    with traced.graph.inserting_before(join):
        fused = traced.graph.call_function(kernels.join_and_shuffle, tuple(join.args[0]))
    for link in chain[:-1]:
        _remove(traced, link, fused)
    # Readers of the joined tensor's size can as well read the shuffled one's.
    if all(user.target == "size" for user in join.users):
        _remove(traced, join, fused)


def _pool_before_relu(traced: fx.GraphModule, node: fx.Node) -> None:
    """The two commute, and the pooled tensor is a quarter of the size."""
    pool, relu = _module(traced, node), _sole_input(node)
    if type(pool) is not nn.MaxPool2d or pool.return_indices or relu is None or not _is_relu(traced, relu):
        return
    if type(_module(traced, source := relu.args[0])) is nn.Conv2d and _only_reader(source, relu):
        node.replace_all_uses_with(relu)
        node.args, relu.args = (source,), (node, *relu.args[1:])
        node.append(relu)


def _only_reader(source: Any, reader: fx.Node) -> bool:
    return all(user is reader or user.target is getattr for user in source.users)


def _work_in_place(traced: fx.GraphModule, node: fx.Node) -> None:
    """Tracing turns `+=` into `+`, and a fresh tensor costs more than the sum itself."""
    source: Any = node.args[0] if node.args else None
    fresh = type(_module(traced, source)) is nn.Conv2d or getattr(source, "target", None) is kernels.add_into
    if not fresh or not _only_reader(source, node):
        return
    if node.target is operator.add:
        node.target = kernels.add_into
    elif _is_relu(traced, node):
        node.op, node.target, node.args, node.kwargs = "call_function", torch.relu_, (source,), {}


def _keep_layout(traced: fx.GraphModule, node: fx.Node) -> None:
    if node.target in ("mean", torch.mean) or type(_module(traced, node)) is nn.AdaptiveAvgPool2d:
        with traced.graph.inserting_before(node):
            node.update_arg(0, traced.graph.call_function(kernels.keep_layout, node.args[:1]))


def _replace_stem(traced: fx.GraphModule, node: fx.Node) -> None:
    if type(conv := _module(traced, node)) is nn.Conv2d and kernels.Stem.suits(conv):
        _set_module(traced, node, kernels.Stem(conv))


def _view_to_reshape(traced: fx.GraphModule, node: fx.Node) -> None:
    """`view` refuses to flatten a channels-last tensor."""
    if node.op == "call_method" and node.target == "view" and not isinstance(node.args[-1], torch.dtype):
        node.target = "reshape"
