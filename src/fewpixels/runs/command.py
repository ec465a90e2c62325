"""The command line that repeats a run, however the run was started."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from fewpixels.attacks import METHODS, Attack, Trained
from fewpixels.core.images import LEVELS
from fewpixels.data.class_lists import read_classes
from fewpixels.data.dataset import ImageData
from fewpixels.data.segmentation import SEGMENTERS
from fewpixels.models.model import Model
from fewpixels.runs.store.manifest import Settings


class _OnlyInPythonError(Exception):
    """The command line has no words for some setting."""


def command_for(
    model: object, data: ImageData | None, settings: Settings, attacks: Mapping[str, Attack], **others: Any
) -> list[str] | None:
    """The words after `fewpixels evaluate`, less --out. `others` are further options, by their names."""
    if not isinstance(model, Model) or data is None or data.arguments is None:
        return None
    if (
        data.arguments.brought != (model.preprocessing, model.classes)
        or model.own_hash() != model.hash_as_loaded
    ):
        return None
    source, given = model.source, data.arguments.options
    try:
        options = {
            "weights": source.weights and _shortened(source.weights),
            "mean": source.mean,
            "std": source.std,
            "trust": source.trusted,
            **given,
            "size": given["size"] and "{}x{}".format(*given["size"]),
            "classes": _classes(given["classes"]),
            **_threat(settings),
            "limit": settings.limit,
            "passes": settings.passes,
            "seed": settings.seed,
            "tuning": None if settings.tuning == "auto" else settings.tuning,
            **others,
            "region": _region(others.get("region")),
        }
        words = [_shortened(source.spec), _shortened(str(data.origin.path)), *_attacks(attacks)]
    except _OnlyInPythonError:
        return None
    for name, value in options.items():
        if value is not None and value is not False:
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            words += [f"--{name.replace('_', '-')}", *[text] * (value is not True)]
    return words


def _shortened(path: str | Path) -> str:
    """The report is handed on, and need not say whose home folder it came from."""
    path, home = str(path), Path.home()
    inside = home != home.parent and Path(path).is_relative_to(home)
    return f"~/{Path(path).relative_to(home).as_posix()}" if inside else path


def _file(path: str | Path) -> str:
    return _shortened(Path(path).expanduser().absolute())


def _classes(classes: Any) -> Any:
    if isinstance(classes, Path) or (isinstance(classes, str) and "," not in classes):
        return _file(classes)
    if classes is None or isinstance(classes, str):
        return classes
    classes = read_classes(classes)
    if any("," in name for name in classes):
        raise _OnlyInPythonError
    return classes


def _region(region: Any) -> str | None:
    if region is None or (isinstance(region, str) and region.lower() in (*SEGMENTERS, "box")):
        return region
    if not isinstance(region, str | Path):
        raise _OnlyInPythonError
    return _file(region)


def _threat(settings: Settings) -> dict[str, Any]:
    budgets, target = settings.budgets, settings.targets
    ks, reaches, units = (list(dict.fromkeys(getattr(each, name) for each in budgets)) for name in _PARTS)
    whole_grid = len(budgets) == len(list(product(ks, reaches))) and len(units) == 1
    if not whole_grid or not (target in (None, "random") or str(target).isdigit()):
        raise _OnlyInPythonError
    levels = [round(eps * LEVELS) for eps in reaches]
    return {
        "k": [k or "all" for k in ks],
        "eps": [
            1 if eps == 1 else f"{level}/{LEVELS}" if level / LEVELS == eps else eps
            for eps, level in zip(reaches, levels, strict=True)
        ],
        "unit": units[0],
        "target": target,
    }


def _attacks(attacks: Mapping[str, Attack]) -> list[str]:
    words = []
    for name, attack in attacks.items():
        if name in METHODS and isinstance(attack, Trained) and "--generator" not in words:
            words += ["--generator", _shortened(attack.path)]
        elif name not in METHODS or isinstance(attack, Trained) or attack != METHODS[name].settings():
            raise _OnlyInPythonError
        words += ["--attack", name]
    return words


_PARTS = ("k", "eps", "unit")
