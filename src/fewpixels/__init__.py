"""Measure how few pixels, changed by how little, make an image classifier wrong."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.7.0"

if TYPE_CHECKING:
    from fewpixels import attacks
    from fewpixels.core.budget import Budget
    from fewpixels.core.errors import BudgetError, InputError
    from fewpixels.core.preprocessing import Preprocessing
    from fewpixels.core.result import Result
    from fewpixels.data.loading import load_data
    from fewpixels.engine.search import Search
    from fewpixels.models.loading import load_model
    from fewpixels.report.page import write_report
    from fewpixels.runs.attack import attack
    from fewpixels.runs.evaluate import evaluate
    from fewpixels.runs.export import export
    from fewpixels.runs.localise import localise
    from fewpixels.runs.run import Run, open_run
    from fewpixels.runs.verify import verify
    from fewpixels.training.classifiers import train_classifier
    from fewpixels.training.generators import train_generator
    from fewpixels.workflows.hardening import harden
    from fewpixels.workflows.papers.fsaa import plan_fsaa
    from fewpixels.workflows.papers.plan import Plan
    from fewpixels.workflows.papers.saif import plan_saif

__all__ = [
    "Budget",
    "BudgetError",
    "InputError",
    "Plan",
    "Preprocessing",
    "Result",
    "Run",
    "Search",
    "attack",
    "attacks",
    "evaluate",
    "export",
    "harden",
    "load_data",
    "load_model",
    "localise",
    "open_run",
    "plan_fsaa",
    "plan_saif",
    "train_classifier",
    "train_generator",
    "verify",
    "write_report",
]

# Names load on first use, so that `fewpixels --help` does not wait for torch.
_HOMES = {
    "Budget": "core.budget",
    "BudgetError": "core.errors",
    "InputError": "core.errors",
    "Plan": "workflows.papers.plan",
    "Preprocessing": "core.preprocessing",
    "Result": "core.result",
    "Run": "runs.run",
    "Search": "engine.search",
    "attack": "runs.attack",
    "evaluate": "runs.evaluate",
    "export": "runs.export",
    "harden": "workflows.hardening",
    "load_data": "data.loading",
    "load_model": "models.loading",
    "localise": "runs.localise",
    "open_run": "runs.run",
    "plan_fsaa": "workflows.papers.fsaa",
    "plan_saif": "workflows.papers.saif",
    "train_classifier": "training.classifiers",
    "train_generator": "training.generators",
    "verify": "runs.verify",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    if name == "attacks":
        return import_module("fewpixels.attacks")
    if name in _HOMES:
        return getattr(import_module(f"fewpixels.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fewpixels' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
