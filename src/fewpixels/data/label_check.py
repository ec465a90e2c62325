"""Whether a data set's labels are the model's classes."""

from torch import Tensor

from fewpixels.core.batch import as_classes
from fewpixels.core.errors import InputError
from fewpixels.core.findings import Code, Finding
from fewpixels.data.selection import Selection, sample_across_classes
from fewpixels.engine.engine import Engine
from fewpixels.metrics.rates import Rate, near_chance, surely_near_chance

CLEAN_CHECK_IMAGES = 100


def check_labels(
    engine: Engine, images: Selection, labels: Tensor | None, allow_low_accuracy: bool
) -> set[Code]:
    """Stop before the long work if the labels do not match the model."""
    files = images.files
    if files is not None and files.lists_all_classes and len(files.classes or ()) != engine.classes:
        raise InputError(
            f"The data names {len(files.classes or ())} classes and the model has {engine.classes}, so the "
            "names cannot be numbered. List all the model's classes in order, with --classes."
        )
    if labels is None:
        return {Code.UNLABELLED}
    as_classes(labels, "The labels", len(labels), engine.classes)
    sample = sample_across_classes(labels, min(CLEAN_CHECK_IMAGES, len(labels)), 0)
    right = 0
    for part in images.indices[sample].split(engine.health.classifier.chunks.size):
        clean, truth = (tensor.to(engine.device) for tensor in images.read(part.tolist()))
        right += int(engine.judge.classify_clean(clean, truth)[1].sum())
    accuracy = Rate(right, len(sample))
    if surely_near_chance(accuracy, engine.classes) and not allow_low_accuracy:
        raise InputError(
            f"Clean accuracy is near chance: {right} of {len(sample)} right, with {engine.classes} classes. "
            f"{Finding(Code.NEAR_CHANCE).remedy} To go on anyway, pass --allow-low-accuracy."
        )
    return {Code.NEAR_CHANCE} if near_chance(accuracy, engine.classes) else set()
