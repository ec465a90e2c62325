"""ONNX files. onnxruntime is the judge, and a copy converted to torch gives gradients. No code is run."""

import hashlib
import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewpixels.classifier.graphs.packaged import Packaged
from fewpixels.classifier.outputs import SCORE_KEYS, Model
from fewpixels.core.errors import InputError, as_input_error
from fewpixels.models.graphs.signatures import check_one_input, read_input
from fewpixels.models.model import Network

_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(double)": torch.float64,
    "tensor(float16)": torch.float16,
    "tensor(uint8)": torch.uint8,
}
# The mean and deviation that bring [0, 1] to each range of ONNX's image metadata.
_RANGES = {
    "nominalrange_0_255": ((0.0,), (1 / 255,)),
    "nominalrange_16_235": ((-16 / 219,), (1 / 219,)),
    "normalized_1_1": ((0.5,), (0.5,)),
}


def from_onnx(path: Path) -> Network:
    # By default onnxruntime sends usage data to Microsoft. It reads this when it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnx
        import onnx2fx
        import onnxruntime
    except ImportError as error:
        raise InputError(
            f"{path} is ONNX, which needs the extra 'onnx': pip install onnxruntime onnx2fx ({error})."
        ) from error
    from fewpixels.models.graphs.onnx_rewrites import class_names, for_converting, without_zip_map
    from fewpixels.models.graphs.unquantised import is_quantised, unquantised

    onnxruntime.disable_telemetry_events()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Fatal errors only.
    # Its idle threads would otherwise spin on the cores that the search needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with as_input_error(f"{path} cannot be loaded as ONNX"):
        # This also refuses weights that are said to lie outside the file's folder.
        stored = onnx.load(path, format="protobuf")
        classes = class_names(stored)
        content = stored.SerializeToString() if without_zip_map(stored) else path
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    inputs = session.get_inputs()
    check_one_input(path, [tensor.name for tensor in inputs])
    shape = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape or [None] * 4]
    signatures, preprocessing = read_input(path, shape, _DTYPES.get(inputs[0].type, inputs[0].type))
    score_names = _scores_among(path, session.get_outputs())

    def run(images: Tensor) -> tuple[Tensor, ...]:
        outputs = session.run(score_names, {inputs[0].name: images.detach().numpy()})
        return tuple(map(torch.from_numpy, outputs))

    quantised = is_quantised(stored)

    @cache
    def convert() -> Model:
        plain = for_converting(unquantised(stored) if quantised else stored, score_names[0])
        converted = onnx2fx.convert(plain)
        return lambda images: converted.forward(images)

    runtime = {"onnxruntime": onnxruntime.__version__}
    graph = Packaged(run, signatures, _digest(path, stored), convert, runtime=runtime, quantised=quantised)
    metadata = {entry.key.lower(): entry.value.lower() for entry in stored.metadata_props}
    preprocessing = replace(preprocessing, bgr=metadata.get("image.bitmappixelformat", "").startswith("bgr"))
    network = Network(graph, preprocessing, classes, declared=True)
    pixel_range = metadata.get("image.nominalpixelrange")
    if pixel_range in _RANGES and signatures[0].dtype.is_floating_point:
        mean, std = _RANGES[pixel_range]
        return replace(network, mean=mean, std=std)
    return network


def _scores_among(path: Path, outputs: list[Any]) -> list[str]:
    """Float outputs with one row for each image. A telling name settles which."""
    floats = [output for output in outputs if _DTYPES.get(output.type, torch.uint8).is_floating_point]
    rows = [output for output in floats if sum(side != 1 for side in output.shape[1:]) <= 1] or floats
    if not rows:
        types = ", ".join(output.type for output in outputs)
        raise InputError(f"{path} returns no float scores, only {types}.")
    names = [output.name for output in rows]
    telling = [name for key in SCORE_KEYS for name in names if name.lower() == key]
    return telling[:1] or names


def _digest(path: Path, stored: Any) -> bytes:
    """With the weights, which may lie in a file beside it."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    for weight in stored.graph.initializer:
        digest.update(weight.raw_data)
    return digest.digest()
