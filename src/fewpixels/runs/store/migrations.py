"""How a run folder of an earlier format is read: one step from each format to the next.

A step works on what was stored, never on today's classes, and stays as it is once its format is released.
"""

import hashlib
import json

import torch

from fewpixels.core.stored import Json, Steps, unchanged

FORMAT = 8


def identity_of(stored: Json) -> str:
    """What ties a shard to its manifest. It is taken from the manifest as stored, before any migration."""
    parts = [stored["settings"], stored["model"]["sha256"], stored["data"]["sha256"], stored["shard_size"]]
    if stored["format"] >= 5:
        parts += [stored["model"]["operations"], stored["attack_code"], stored["health"]]
    if stored["format"] >= 6:
        parts += [stored["data"]["nested_sample"], stored["extends"] and identity_of(stored["extends"])]
    if stored["format"] >= 7:
        parts += [stored["model"]["views"]]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _manifest_from_3(stored: Json) -> Json:
    return stored | {"command": None}


def _manifest_from_4(stored: Json) -> Json:
    source = stored["model"]["source"] or {}
    # A standardisation that the model brought with it was not recorded.
    given = {name: source[name] for name in ("mean", "std") if source.get(name)}
    # Averaged weights were passed over, and so was the pixel range that an ONNX file declares.
    if source.get("weights"):
        source = source | {"weights": source["weights"] + "#raw"}
    if source and "onnxruntime" in stored["versions"] and not given:
        source = source | {"mean": [0.0], "std": [1.0]}
    model = stored["model"] | {
        "source": source or None,
        "operations": None,
        "code": None,
        "standardisation": given or None,
    }
    return stored | {"model": model, "attack_code": None}


def _shard_from_1(stored: Json) -> Json:
    """It has no times. Nor has it SSIM, which the reader computes from its images."""
    unknown = torch.full(stored["passes"].shape[1:], torch.nan).tolist()
    return stored | {
        "example_ssim": torch.zeros(0, 2),
        "notes": stored["notes"] | {"search_seconds": unknown},
    }


def _shard_from_2(stored: Json) -> Json:
    return stored | {"notes": stored["notes"] | {"gains": {}}}


def _shard_from_4(stored: Json) -> Json:
    """It records no effort, and only counts the images that fell late. The first so many stand for them."""
    zeros, notes = torch.zeros_like(stored["passes"]), dict(stored["notes"])
    gains = notes.pop("gains")
    cells = stored["example_row"], stored["example_attack"]
    fooled = zeros.index_put(cells, stored["example_fits"].long(), accumulate=True) > 0
    return stored | {
        "fell_late": fooled & (fooled.cumsum(0) <= torch.tensor(gains.get("still-rising", 0))),
        "fell_to_scores": fooled & (fooled.cumsum(0) <= torch.tensor(gains.get("gradients-mislead", 0))),
        "gradient_passes": zeros,
        "score_passes": zeros,
        "closing_in": zeros.bool(),
        "margin_closed": torch.ones(zeros.shape),
        "closed_by_scores": torch.zeros(zeros.shape),
        "notes": notes,
    }


def _manifest_from_5(stored: Json) -> Json:
    return stored | {"data": stored["data"] | {"nested_sample": False}, "extends": None}


def _shard_from_5(stored: Json) -> Json:
    """No search stopped early, and none left anything to go on from."""
    passes, zeros = stored["passes"].clone(), torch.zeros_like(stored["passes"])
    # A search that served several budgets is on record under each, with the very same time.
    seconds = torch.tensor(stored["notes"]["search_seconds"], dtype=torch.float64)
    passes[:, :, 1:] *= seconds[:, 1:] != seconds[:, :-1]
    return stored | {
        "total_passes": passes.sum((1, 2)),
        **dict.fromkeys(("stopped_at", "audited_at", "limits"), zeros),
        **dict.fromkeys(("fell_in_audit", "proposed", "scores_moved"), zeros.bool()),
        "faults": torch.zeros(*zeros.shape, 0, dtype=torch.bool),
        "miss_cells": torch.zeros(0, 3, dtype=torch.int),
        "miss_places": torch.zeros(0, dtype=torch.int),
        "miss_values": torch.zeros(0),
        "notes": stored["notes"] | {"faults": []},
    }


def _manifest_from_6(stored: Json) -> Json:
    return stored | {"model": stored["model"] | {"views": None}}


def _shard_from_6(stored: Json) -> Json:
    return stored | dict.fromkeys(("radius", "radius_with_ties"), torch.full_like(stored["labels"], -1))


def _manifest_from_7(stored: Json) -> Json:
    return stored | {"details": {}}


def _shard_from_7(stored: Json) -> Json:
    return stored | {
        "found_at": torch.zeros_like(stored["passes"]),
        "example_squares": torch.zeros_like(stored["example_row"]),
        "square_places": torch.zeros(0, dtype=torch.int),
    }


# By the format that each step starts from.
MANIFEST_STEPS: Steps = {
    1: unchanged,
    2: unchanged,
    3: _manifest_from_3,
    4: _manifest_from_4,
    5: _manifest_from_5,
    6: _manifest_from_6,
    7: _manifest_from_7,
}
SHARD_STEPS: Steps = {
    1: _shard_from_1,
    2: _shard_from_2,
    3: unchanged,
    4: _shard_from_4,
    5: _shard_from_5,
    6: _shard_from_6,
    7: _shard_from_7,
}
