"""`fp.certify`: a proof for each image, with no search."""

import tempfile
from typing import Any

import torch

from fewpixels.api.attack import channels_first
from fewpixels.api.evaluate import evaluate
from fewpixels.checks.certificate import certifier_for, voting_of
from fewpixels.classifier.health import PROBE_IMAGES
from fewpixels.classifier.outputs import Model
from fewpixels.classifier.prepared import prepare
from fewpixels.core.batch import as_classes
from fewpixels.core.budget import Budget
from fewpixels.core.images import as_images
from fewpixels.voting.radius import Certificate


@torch.inference_mode(False)
def certify(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    device: str | torch.device | None = None,
    workers: int | None = None,
    ray: str | None = None,
    threads: int | None = None,
) -> Certificate:
    """Prove, for each image, how many pixels may take any values while the model's answer stays the same.

    The images are all held in memory. For a data set, use `fp.evaluate` with `method=[]`.

    Args:
        model: What `fp.train_certified` returns, or its file loaded by `fp.load_model`.
        images: As in `fp.attack`, at the model's input size.
        labels: A class number per image, or one-hot. None takes the model's own predictions.
        device: Where to work; by default, where the model is. The caller's model is never moved.
        workers: Work in so many processes, as in `fp.evaluate`.
        ray: Work on this Ray cluster, as in `fp.evaluate`.
        threads: CPU threads for each worker.

    Returns:
        Each image's predicted class and radius, on the CPU.

    Raises:
        InputError: If the model has no certificate, or something in it mixes its views.
    """
    voting_of(model)
    given = channels_first(images, labels, model)
    clean = as_images(given)
    with prepare(
        model, clean[:PROBE_IMAGES], 0, device if workers is None and ray is None else "cpu"
    ) as prepared:
        certifier = certifier_for(prepared)
        labels = None if labels is None else as_classes(labels, "labels", len(clean), prepared.classes)
        if workers is None and ray is None:
            predicted, radius, _ = certifier.certify(clean)
            return Certificate(predicted, radius if labels is None else radius.where(predicted == labels, -1))
    data = clean if labels is None else (clean, labels)
    where: dict[str, Any] = {"device": device, "workers": workers, "ray": ray, "threads": threads}
    with tempfile.TemporaryDirectory() as folder:
        run = evaluate(
            model, data, Budget(1), folder, method=[], allow_low_accuracy=True, progress=False, **where
        )
        return run.certificate()
