"""A quantised ONNX graph without its rounding, which has no gradient."""

import copy
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_SUMS = ("Conv", "Gemm", "MatMul", "Add", "BatchNormalization")


def is_quantised(stored: onnx.ModelProto) -> bool:
    return any(node.op_type == "DequantizeLinear" for node in stored.graph.node)


def unquantised(stored: onnx.ModelProto) -> onnx.ModelProto:
    """For graphs that wrap float operators in QuantizeLinear and DequantizeLinear. Raises for others."""
    plain = copy.deepcopy(stored)
    graph = plain.graph
    fixed = {tensor.name: tensor for tensor in stored.graph.initializer}
    fixed |= {node.output[0]: node.attribute[0].t for node in stored.graph.node if node.op_type == "Constant"}
    inputs = {value.name for value in graph.input} - fixed.keys()
    sums = {node.output[0] for node in graph.node if node.op_type in _SUMS}
    squashed = {node.output[0] for node in graph.node if node.op_type in ("Softmax", "Sigmoid")}

    def constant(name: str, values: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
        return name

    def add(operator: str, arguments: list[str], result: str) -> str:
        graph.node.append(helper.make_node(operator, arguments, [result]))
        return result

    del graph.node[:], graph.value_info[:]
    for node in stored.graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            graph.node.append(node)
            continue
        source, result = node.input[0], node.output[0]
        scale, *given_zero = (numpy_helper.to_array(fixed[name]) for name in node.input[1:] if name)
        zero = given_zero[0] if given_zero else np.zeros((), np.uint8)
        if node.op_type == "DequantizeLinear" and source in fixed:
            weights = numpy_helper.to_array(fixed[source]).astype(np.float32)
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1)
            shape = [-1 if place == axis % weights.ndim else 1 for place in range(weights.ndim)]
            constant(result, (weights - np.reshape(zero, shape)) * np.reshape(scale, shape))
        elif node.op_type == "DequantizeLinear" and source in inputs:
            centred = add("Sub", [source, constant(f"{result}/zero", zero)], f"{result}/at")
            add("Mul", [centred, constant(f"{result}/step", scale)], result)
        elif node.op_type == "QuantizeLinear":
            # Changed pixels drive activations past the calibrated range, so its ends matter.
            levels = np.iinfo(zero.dtype)
            # Half a step wider, so that a pixel at exactly 0 or 1 keeps its gradient.
            low = constant(f"{result}/low", ((levels.min - 0.5 - zero.astype(np.float32)) * scale).min())
            high = constant(f"{result}/high", ((levels.max + 0.5 - zero.astype(np.float32)) * scale).max())
            # After a sum, a range that starts at 0 has swallowed a ReLU.
            if source in sums and np.all(zero == levels.min):
                add("Min", [add("Relu", [source], f"{result}/relu"), high], result)
            elif source in squashed:
                add("Identity", [source], result)
            else:
                add("Clip", [source, low, high], result)
        else:
            add("Identity", [source], result)
    return plain
