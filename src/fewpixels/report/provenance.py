"""How a run was made, and how to repeat it."""

from fewpixels.core.commands import repeat
from fewpixels.report.conditions import NAMED_REGIONS, join_with_or
from fewpixels.runs.analysis.breakdown import Breakdown
from fewpixels.runs.run import StoredRun


def provenance_of(run: StoredRun, breakdown: Breakdown) -> dict[str, str]:
    manifest = run.manifest
    minutes, seconds = divmod(round(breakdown.seconds), 60)
    time = f"{minutes:,} min {seconds} s" if minutes else f"{breakdown.seconds:.1f} s"
    counts = join_with_or([str(count) for count in breakdown.threads] or ["no"])
    threads = "1 thread" if counts == "1" else f"{counts} threads"
    search = {
        "Passes": f"{breakdown.passes:,} in all, where one is an image forward or backward",
        "Searched on": f"{manifest.recipe}; judged on the original",
    }
    return (search if manifest.settings.attacks else {}) | {
        "Seed": str(manifest.settings.seed),
        "Time": f"{time} on {manifest.device}, with {threads}",
        "Versions": ", ".join(f"{name} {number}" for name, number in manifest.versions.items()),
        "Weights hash": manifest.model.sha256,
        "Operations hash": manifest.model.operations or "not recorded",
        "Data hash": manifest.data.sha256,
    }


def how_to_repeat(run: StoredRun) -> tuple[str, str]:
    """A command, or failing that a call of `fp.evaluate`, and a note on it."""
    out = f"{run.path.resolve().name}-again"
    note = "The figures repeat exactly with the same versions, kind of device and threads."
    if run.manifest.extends is not None:
        note = (
            "This run was extended, so one made in one go may differ a little. manifest.json has each step."
        )
    if run.command is not None:
        return str(repeat(run.command, out)), note
    return _evaluate_call(run, out), (
        "No command line is on record. Give the same model and data, and the attacks' settings from "
        f"manifest.json. {note}"
    )


def _evaluate_call(run: StoredRun, out: str) -> str:
    """Targets and masks that were given as tensors are on record only as hashes, and are written as dots."""
    settings = run.manifest.settings
    budgets = [f"fp.Budget({budget.k}, {budget.eps!r}, {budget.unit!r})" for budget in settings.budgets]
    arguments = [f"method={list(settings.attacks)}", f"passes={settings.passes}", f"seed={settings.seed}"]
    if settings.targets == "random":
        arguments.append("targets='random'")
    elif settings.targets:
        arguments.append(f"targets={settings.targets}" if settings.targets.isdigit() else "targets=...")
    if settings.region:
        kind = settings.region.partition(":")[0]
        arguments.append(f"region={kind!r}" if kind in NAMED_REGIONS else "region=...")
    optional = {"limit": settings.limit, "tuning": settings.tuning, "shard_size": run.manifest.shard_size}
    arguments += [f"{name}={value!r}" for name, value in optional.items() if value is not None]
    return f"fp.evaluate(model, data, [{', '.join(budgets)}], {out!r}, {', '.join(arguments)})"
