"""Computing one shard: every attack at every budget, on a few images."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from fewpixels.attacks import Attack, fallback_for
from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.findings import Code
from fewpixels.core.images import packed, unpacked
from fewpixels.engine.engine import Engine
from fewpixels.engine.isolation import seeded
from fewpixels.engine.ledger import Ledger
from fewpixels.engine.tuning import Tuned
from fewpixels.runs.goals import start
from fewpixels.runs.manifest import Manifest
from fewpixels.runs.parts import Part
from fewpixels.runs.shard import Shard, similarities

# With fewer passes, one search may end before it has come down to the small k, so each k gets its own.
LEAST_SHARED_PASSES = 100


@dataclass(frozen=True)
class Work:
    manifest: Manifest
    engine: Engine
    tuned: Tuned
    attacks: list[Attack]

    def shard(self, part: Part, on_progress: Callable[[float], None]) -> Shard:
        """`on_progress` is given how many of the shard's images are done, as a fraction."""
        with seeded(self.manifest.settings.seed + part.number, self.engine.device):
            return self._compute(part, on_progress)

    def _compute(self, part: Part, on_progress: Callable[[float], None]) -> Shard:
        began, settings = time.perf_counter(), self.manifest.settings
        clean, labels, region = unpacked(part.images), part.labels, part.region
        begun = start(
            self.engine,
            clean,
            labels if self.manifest.data.labelled else None,
            part.targets,
            region,
            settings.seed,
        )

        shape = len(clean), len(self.attacks), len(settings.budgets)
        passes, relaxed = torch.zeros(shape, dtype=torch.long), torch.full(shape, -1)
        seconds = torch.zeros(shape[1:], dtype=torch.float64)
        flags: defaultdict[Code, Tensor] = defaultdict(lambda: torch.zeros(len(clean), dtype=torch.bool))
        flags[Code.NAN_OUTPUTS] = begun.predicted < 0
        examples = _Examples(Batch(clean, labels, region=region), settings.budgets)

        gains: defaultdict[Code, Tensor] = defaultdict(lambda: torch.zeros(shape[1:], dtype=torch.long))
        shared = settings.passes >= LEAST_SHARED_PASSES
        plans = [_searches(settings.budgets, shared and self.engine.descends(each)) for each in self.attacks]
        finished = 0

        def advance(done: float) -> None:
            on_progress((finished * len(clean) + done) / sum(map(len, plans)))

        for which, attack in enumerate(self.attacks):
            # Budgets come smallest first, and an example counts for every budget that allows it.
            fooled = torch.zeros(len(clean), len(settings.budgets), dtype=torch.bool)
            for places in plans[which]:
                served, before = settings.budgets[places], time.perf_counter()
                ledger = self.engine.search(
                    self.tuned, begun.batch, begun.attacked & ~fooled[:, places.start], served[-1], attack,
                    fallback=fallback_for(attack), passes=settings.passes, seed=settings.seed,
                    down_to=served[0].k if len(served) > 1 else None, on_progress=advance,
                )  # fmt: skip
                seconds[which, places] = time.perf_counter() - before
                fooled[ledger.found] |= examples.add(which, ledger)
                passes[:, which, places] = ledger.passes.unsqueeze(1)
                if (raw := ledger.diagnostics.get("saif.relaxed_success")) is not None:
                    relaxed[raw, which, places.start] = ledger.diagnostics["saif.relaxed_changed"][raw]
                for code, flagged in ledger.flags.items():
                    flags[code] |= flagged
                for code, counts in ledger.gains([budget.k for budget in served]).items():
                    gains[code][which, places] = counts
                finished += 1

        kept = examples.rows()
        return Shard(
            indices=part.indices,
            labels=begun.batch.labels.cpu(),
            targets=torch.full_like(labels, -1) if begun.batch.targets is None else begun.batch.targets.cpu(),
            clean_predicted=begun.predicted,
            clean_correct=begun.correct,
            attacked=begun.attacked,
            passes=passes,
            relaxed_changed=relaxed,
            **examples.columns(),
            clean_images=packed(clean[kept]),
            regions=torch.zeros(0, dtype=torch.bool) if region is None else region[kept],
            notes={
                "sources": part.sources,
                "findings": {code: int(flagged.sum()) for code, flagged in flags.items() if flagged.any()},
                "gains": {code: counts.tolist() for code, counts in gains.items()},
                "seconds": round(time.perf_counter() - began, 3),
                "search_seconds": seconds.tolist(),
                "device": self.engine.device.type,
                "threads": torch.get_num_threads(),
            },
        )


def _searches(budgets: list[Budget], shared: bool) -> list[slice]:
    """The budgets that each search serves. A shared one takes every k of one eps and unit."""

    def search_of(place: int) -> object:
        budget = budgets[place]
        return (budget.eps, budget.unit) if shared and budget.k is not None else place

    groups = (list(places) for _, places in groupby(range(len(budgets)), search_of))
    return [slice(places[0], places[-1] + 1) for places in groups]


class _Examples:
    """Collects judged examples as sparse edits."""

    def __init__(self, batch: Batch, budgets: list[Budget]) -> None:
        self._batch, self._budgets = batch, budgets
        self._parts: defaultdict[str, list[Tensor]] = defaultdict(list)

    def add(self, attack: int, ledger: Ledger) -> Tensor:
        """Returns which budgets allow each of the ledger's examples."""
        rows = ledger.found.nonzero().squeeze(1)
        batch, changed = self._batch.select(rows), ledger.examples.cpu()[rows]
        fits = torch.stack(
            [budget.allows(batch.images, changed, batch.region) for budget in self._budgets], 1
        )
        differs = (batch.images != changed).flatten(1)
        for name, values in {
            "example_row": rows,
            "example_attack": torch.full_like(rows, attack),
            "example_predicted": ledger.predicted[rows],
            "example_pixels": Budget(unit="pixel").count(batch.images, changed),
            "example_values": differs.sum(1),
            "example_fits": fits,
            "example_ssim": similarities(batch.images, changed),
            "edit_places": differs.nonzero()[:, 1].int(),
            "edit_values": changed.flatten(1)[differs],
        }.items():
            self._parts[name].append(values)
        return fits

    def rows(self) -> Tensor:
        rows: Tensor = torch.cat(self._parts["example_row"]).unique()
        return rows

    def columns(self) -> dict[str, Tensor]:
        return {name: torch.cat(parts) for name, parts in self._parts.items()}
