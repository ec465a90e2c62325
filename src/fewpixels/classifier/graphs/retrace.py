"""From a graph that only runs, to a module that the search can read.

Inside TorchScript or an exported graph the search cannot smooth ReLU's slope, fold batch norm or choose its
batch size, so it would be weaker and slower than on the same network as Python code. This records one call,
and rebuilds it from ordinary layers for any number of images. The rebuilding guesses which dimension is the
batch, so the caller must check the result.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from fewpixels.classifier.outputs import Model, scores_in

aten = torch.ops.aten


def retraced(model: Model, example: Tensor) -> fx.GraphModule:
    """Raises if the model's steps depend on the image."""
    from torch.fx.experimental.proxy_tensor import make_fx

    # Traced TorchScript reads sizes out of tensors. A read of the image itself is refused below.
    record = make_fx(lambda images: scores_in(model(images), len(images)), _error_on_data_dependent_ops=False)
    with torch.no_grad(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        return _Rebuilder(record(example)).rebuilt()


class _Rebuilder(fx.Interpreter):
    """Computes what does not depend on the image, and writes the rest into a new graph."""

    def __init__(self, recorded: fx.GraphModule) -> None:
        super().__init__(recorded)
        self._root, self._graph = nn.Module(), fx.Graph()
        self._rules: dict[Any, Callable[..., Any]] = {
            aten.convolution: self._convolution,
            aten._convolution: self._convolution,
            aten.native_batch_norm: self._batch_norm,
            aten._native_batch_norm_legit_no_training: lambda x, scale, shift, mean, variance, _, eps: (
                self._batch_norm(x, scale, shift, mean, variance, False, 0, eps)
            ),
            aten.max_pool2d_with_indices: self._max_pool,
            aten.addmm: lambda bias, x, weight, beta=1, alpha=1: self._linear(x, weight, bias, beta, alpha),
            aten.mm: self._linear,
            aten.relu: lambda x: self._call(F.relu, x),
            aten.relu_: lambda x: self._call(F.relu, x),
            aten.log_sigmoid_forward: lambda x: (self._call(F.logsigmoid, x), None),
            aten._softmax: lambda x, dim, _: self._call(torch.softmax, x, dim),
            aten._scaled_dot_product_flash_attention_for_cpu: self._attention,
            aten.view: self._reshape,
            aten._unsafe_view: self._reshape,
            aten.expand: lambda x, size: self._call(aten.expand.default, x, [-1, *size[1:]]),
            # Pooling uses it to restate the strides of a 1 x 1 map.
            aten.as_strided_: lambda x, *_: x,
            aten.cat: self._cat,
        }

    def rebuilt(self) -> fx.GraphModule:
        self._graph.output(self.run(self._graph.placeholder("images"), enable_io_processing=False))
        return fx.GraphModule(self._root, self._graph).eval().requires_grad_(False)

    def run_node(self, node: fx.Node) -> Any:
        self._shape = getattr(node.meta.get("val"), "shape", None)
        return super().run_node(node)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        varies = any(isinstance(leaf, fx.Node) for leaf in pytree.tree_leaves((args, kwargs)))
        if not varies or (target is operator.getitem and isinstance(args[0], tuple)):
            return target(*args, **kwargs)
        packet = getattr(target, "overloadpacket", target)
        if packet in (aten._local_scalar_dense, aten.is_nonzero, aten.equal):
            raise ValueError("its steps depend on the image")
        if packet is not target and target._schema.is_mutable and not isinstance(args[0], fx.Node):
            raise ValueError("it writes into a tensor of its own")
        lifted = self._rules[packet](*args, **kwargs) if packet in self._rules else None
        if lifted is not None:
            return lifted
        if target is aten.mean.dim:
            target = torch.mean
        return self._call(target, *args, **{name: kwargs[name] for name in kwargs if name != "device"})

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
        args, kwargs = pytree.tree_map_only(Tensor, self._constant, (args, kwargs))
        return self._graph.call_function(function, args, kwargs)

    def _constant(self, tensor: Tensor) -> fx.Node:
        self._root.register_buffer(name := f"constant_{len(self._graph.nodes)}", tensor.detach().clone())
        return self._graph.get_attr(name)

    def _layer(self, layer: nn.Module, x: fx.Node, **weights: Tensor | None) -> fx.Node:
        for name, weight in weights.items():
            copied = None if weight is None else nn.Parameter(weight.detach().contiguous().clone())
            setattr(layer, name, copied)
        self._root.add_module(name := f"layer_{len(self._graph.nodes)}", layer)
        return self._graph.call_module(name, (x,))

    def _convolution(self, x: Any, weight: Any, bias: Any, *settings: Any) -> fx.Node | None:
        stride, padding, dilation, transposed, _output_padding, groups = settings[:6]
        if transposed or not _fixed(weight, bias) or weight.ndim != 4:
            return None
        steps = (_pair(each) for each in (weight.shape[2:], stride, padding, dilation))
        layer = nn.Conv2d(weight.shape[1] * groups, len(weight), *steps, groups=groups, device="meta")  # type: ignore[misc, arg-type]
        return self._layer(layer, x, weight=weight, bias=bias)

    def _linear(self, x: Any, weight: Any, bias: Any = None, beta: float = 1, alpha: float = 1) -> Any:
        if not _fixed(weight, bias) or (bias is not None and bias.shape != weight.shape[1:]):
            return None
        layer = nn.Linear(len(weight), weight.shape[1], device="meta")
        return self._layer(layer, x, weight=alpha * weight.T, bias=None if bias is None else beta * bias)

    def _batch_norm(
        self, x: Any, scale: Any, shift: Any, mean: Any, variance: Any, training: bool, _: float, eps: float
    ) -> tuple[fx.Node, None, None] | None:
        if training:
            return None
        return self._call(F.batch_norm, x, mean, variance, scale, shift, eps=eps), None, None

    def _max_pool(
        self, x: Any, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
    ) -> tuple[fx.Node, None]:
        return self._layer(nn.MaxPool2d(size, stride or size, padding, dilation, ceil_mode=ceil), x), None

    def _attention(
        self, query: Any, key: Any, value: Any, dropout: float = 0, causal: bool = False, **rest: Any
    ) -> Any:
        attend = F.scaled_dot_product_attention
        return (self._call(attend, query, key, value, dropout_p=dropout, is_causal=causal, **rest), None)

    def _reshape(self, x: fx.Node, size: Any) -> fx.Node | None:
        if isinstance(size, torch.dtype) or not self._shape:
            return None
        return self._call(torch.reshape, x, (-1, *self._shape[1:]))

    def _cat(self, parts: list[Any], dim: int = 0) -> fx.Node:
        """A constant part, such as a class token, is repeated for each image."""
        first = next(part for part in parts if isinstance(part, fx.Node))

        def repeated(part: Tensor) -> fx.Node:
            count = self._graph.call_method("size", (first, 0))
            zeros = self._graph.call_method("new_zeros", (first, (count, *part.shape[1:])))
            return self._call(operator.add, zeros, part[:1])

        batched = [repeated(part) if isinstance(part, Tensor) else part for part in parts]
        return self._call(torch.cat, batched, dim)


def _fixed(*values: Any) -> bool:
    return not any(isinstance(value, fx.Node) for value in values)


def _pair(values: Any) -> tuple[int, int]:
    return values[0], values[-1]
