"""The surrogate: what the search runs on in place of ONNX, TorchScript or an exported graph."""

import copy
import io
import logging
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import replace

import torch
from torch import Tensor, nn

from fewpixels.classifier.batch_sizes import chunk_size, padded
from fewpixels.classifier.graphs.packaged import Packaged
from fewpixels.classifier.health import Health, check_health
from fewpixels.classifier.isolation import Borrowed
from fewpixels.core.findings import Code

# The share of the logits' range by which a surrogate may be off; and, where the model returns probabilities,
# how far below the top logit those keep enough digits to compare.
EXACT = 1e-3, 8.0
HALF_PRECISION = 2e-2, 8.0
QUANTISED = 0.15, 3.0

logger = logging.getLogger("fewpixels")


def with_surrogate(health: Health, images: Tensor) -> Health:
    """Add the first differentiable copy whose scores agree with the model's, which stays the judge."""
    model, device = health.classifier.model, health.probe.device
    graphs = list(_graphs_in(model)) if isinstance(model, nn.Module) else []
    packages = [graph for graph in graphs if isinstance(graph, Packaged)]
    foreign = any(each.convert for each in packages)
    steady = not health.codes & {Code.RANDOM_OUTPUTS, Code.BATCH_DEPENDENT}
    # First rebuilt from ordinary layers. Failing that, a foreign graph is tried as its converter left it.
    tries = [True] if graphs and steady else []
    if foreign:
        tries.append(False)
    for retrace in tries:
        # Only a retraced copy leaves the CPU.
        size = chunk_size(images[0].numel(), device) if retrace else health.classifier.chunks.size
        try:
            # A graph from torch.fx prints a traceback of its own when it fails.
            with redirect_stderr(io.StringIO()):
                converted = {id(graph): _convert(graph, health.probe, retrace) for graph in graphs}
                copied = copy.deepcopy(model, converted).to(device)  # type: ignore[attr-defined]
                found = check_health(copied, Borrowed(copied), images, device, size)
            # Only the copy shows whether a single output is a logit, a probability or its logarithm.
            judged = replace(health.classifier, boundary=found.classifier.boundary)
            found = replace(found, error=_checked_error(health, found, packages))
        except Exception as error:  # Converting and tracing may raise anything.
            logger.debug("Not searching on a surrogate: %r", error)
        else:
            codes = health.codes | {Code.QUANTISED for each in packages if each.quantised}
            return replace(health, classifier=judged, codes=codes - {Code.MISSING_GRADIENTS}, surrogate=found)
    if foreign:
        return replace(health, codes=health.codes - {Code.MISSING_GRADIENTS} | {Code.NOT_CONVERTED})
    scripted = len(packages) < len(graphs) or any(each.scripted for each in packages)
    return replace(health, codes=health.codes | {Code.SCRIPT_AS_IT_IS}) if scripted else health


def _graphs_in(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, Packaged | torch.jit.ScriptModule):
        yield module
    else:
        for child in module.children():
            yield from _graphs_in(child)


def _convert(graph: nn.Module, probe: Tensor, retrace: bool) -> nn.Module:
    # Here, since it rests on torch's private names, and a failure must only cost the copy.
    from fewpixels.classifier.graphs.retrace import retraced

    if not isinstance(graph, Packaged):
        return retraced(graph, probe[:2].clone()) if retrace else graph
    surrogate, signature = graph.converted(), graph.signature
    count = min(max(2, signature.least), signature.most or signature.least + 1)
    return retraced(surrogate.run_batch, padded(probe[:1].float().cpu(), count)) if retrace else surrogate


def _checked_error(original: Health, surrogate: Health, packages: list[Packaged]) -> float:
    """The largest gap between their logits. Raises unless it is small, and the surrogate has gradients."""
    if not surrogate.has_gradients:
        raise ValueError("it has no gradients")
    if surrogate.codes & {Code.BATCH_DEPENDENT} - original.codes:
        raise ValueError("it mixes the images of a batch")
    if any(package.quantised for package in packages):
        tolerance, depth = QUANTISED
    elif any(package.signature.dtype.itemsize == 2 for package in packages):
        tolerance, depth = HALF_PRECISION
    else:
        tolerance, depth = EXACT
    floor = -depth if Code.PROBABILITIES in original.codes else -torch.inf
    pair = original.logits, surrogate.logits
    if Code.PROBABILITIES in surrogate.codes - original.codes:
        # Only the copy shows a last sigmoid, so they have no logits in common.
        judged = replace(original.classifier, boundary=surrogate.classifier.boundary)
        pair = judged.scores(original.probe), surrogate.classifier.scores(surrogate.probe)
    theirs, ours = ((logits - logits.amax(1, keepdim=True)).clamp(min=floor) for logits in pair)
    error, spread = float((ours - theirs).abs().max()), -float(theirs.min())
    if not error <= tolerance * spread:
        raise ValueError(f"logits differ by {error:.3g} where they span {spread:.3g}")
    return error
