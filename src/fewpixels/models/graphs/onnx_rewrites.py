"""Changes to an ONNX graph that leave its scores as they are."""

import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper


def without_zip_map(stored: onnx.ModelProto) -> bool:
    """scikit-learn's graphs end by putting each image's scores in a dict. Returns whether this one did."""
    graph = stored.graph
    maps = {node.output[0]: node for node in graph.node if node.op_type == "ZipMap"}
    for output in graph.output:
        if node := maps.get(output.name):
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
            output.CopyFrom(helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, [None, None]))
    return bool(maps)


def class_names(stored: onnx.ModelProto) -> list[str] | None:
    """Those that scikit-learn's operators hold, unless they only count from 0."""
    nodes = stored.graph.node
    attributes = (attribute for node in nodes for attribute in node.attribute)
    found = [
        [name.decode() for name in attribute.strings] or list(map(str, attribute.ints))
        for attribute in attributes
        if attribute.name.startswith("classlabels_")
    ]
    # With no ZipMap, the top score's place is looked up in a constant called "classes".
    if any(node.op_type == "ArrayFeatureExtractor" for node in nodes):
        constants = (tensor for tensor in stored.graph.initializer if tensor.name == "classes")
        found += [list(map(str, numpy_helper.to_array(tensor).ravel())) for tensor in constants]
    return found[0] if found and found[0] != list(map(str, range(len(found[0])))) else None


def for_converting(stored: onnx.ModelProto, output: str) -> onnx.ModelProto:
    """Only what the output depends on, since other steps may have no counterpart in torch."""
    plain = copy.deepcopy(stored)
    graph, needed = plain.graph, {output}
    nodes: list[onnx.NodeProto] = []
    # A branch reads values without listing them.
    branches = any(attribute.HasField("g") for node in graph.node for attribute in node.attribute)
    for node in reversed(stored.graph.node):
        if branches or needed.intersection(node.output):
            needed.update(node.input)
            nodes += reversed(_counting_from_the_start(node) if node.op_type == "Gather" else [node])
    del graph.node[:], graph.output[:]
    graph.node.extend(reversed(nodes))
    graph.output.extend(value for value in stored.graph.output if value.name == output)
    return plain


def _counting_from_the_start(gather: onnx.NodeProto) -> list[onnx.NodeProto]:
    """onnx2fx fails on a negative index, so each is taken modulo the length of its axis."""
    (data, indices), name = gather.input, gather.output[0]
    axis = next((attribute.i for attribute in gather.attribute if attribute.name == "axis"), 0)
    shape, place, length, single, long, wrapped = (f"{name}/{number}" for number in range(6))
    return [
        helper.make_node("Shape", [data], [shape]),
        helper.make_node("Constant", [], [place], value=numpy_helper.from_array(np.array([axis], np.int64))),
        helper.make_node("Gather", [shape, place], [length]),
        helper.make_node("Squeeze", [length], [single]),
        helper.make_node("Cast", [indices], [long], to=onnx.TensorProto.INT64),
        helper.make_node("Mod", [long, single], [wrapped]),
        helper.make_node("Gather", [data, wrapped], [name], axis=axis),
    ]
