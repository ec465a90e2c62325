"""A whole evaluation in miniature, of a small pretrained model and photos that scikit-image ships."""

from pathlib import Path

import numpy as np
from skimage import data as samples

from fewpixels.api.evaluate import evaluate
from fewpixels.api.run import Run
from fewpixels.core.budget import Budget
from fewpixels.data.dataset import DataSource, ImageData, Stored
from fewpixels.models.loading import load_model

MODEL = "timm:resnet18.tv_in1k"
KS = (1, 4, 16, 64)
PASSES = 150


def demo(out: Path, device: str | None = None) -> Run:
    model = load_model(MODEL)
    photos = {
        "cat": samples.chelsea(),
        "coffee": samples.coffee(),
        "rocket": samples.rocket(),
        "motorcycle": samples.stereo_motorcycle()[0],
        "astronaut": samples.astronaut(),
        "cameraman": samples.camera(),
    }
    pixels = [np.atleast_3d(photo).transpose(2, 0, 1) for photo in photos.values()]
    stored = Stored(len(photos), read=pixels.__getitem__, source=list(photos).__getitem__, labels=None)
    data = ImageData(stored, None, DataSource(None, model.preprocessing, model.classes))
    return evaluate(model, data, [Budget(k) for k in KS], out, passes=PASSES, device=device)
