"""Collecting what each search of a few images found and spent, as the columns of a shard."""

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.findings import Code
from fewpixels.core.units import PIXEL
from fewpixels.search.ledger import Ledger

# With fewer passes than this, unchanged scores may be chance.
FLAT_AFTER_PASSES = 20


class Tally:
    """What the searches spent and measured, and their judged examples as sparse edits."""

    def __init__(self, batch: Batch, attacks: int, budgets: list[Budget], keeps_diagnostics: bool) -> None:
        count = len(batch.images)
        shape = count, attacks, len(budgets)
        self._batch, self._budgets, self._keeps_diagnostics = batch, budgets, keeps_diagnostics
        self.fooled = torch.zeros(shape, dtype=torch.bool)
        self.columns = {"relaxed_changed": torch.full(shape, -1)}
        """Each is images x attacks x budgets."""
        self._examples: list[dict[str, Tensor]] = []
        self.spent = torch.zeros(count, dtype=torch.long)
        self.diagnostics: dict[str, Tensor] = {}
        self._flags: dict[Code, Tensor] = {}
        # Images x budgets, by any attack.
        self._searched = torch.zeros(count, len(budgets), dtype=torch.bool)
        self._proposed = torch.zeros_like(self._searched)
        self._scores_moved = torch.zeros_like(self._searched)

    def add(self, attack: int, served: slice, wanted: Tensor, ledger: Ledger) -> None:
        """One search, for the budgets `served`."""
        self._add_examples(attack, ledger)
        self.spent += ledger.passes
        measures = {
            "passes": ledger.passes.unsqueeze(1),
            "gradient_passes": ledger.effort["gradients"].unsqueeze(1),
            "score_passes": ledger.effort["scores"].unsqueeze(1),
            **ledger.convergence.measures(ledger.changed, [budget.k for budget in self._budgets[served]]),
        }
        for name, values in measures.items():
            column = self.columns.setdefault(name, values.new_zeros(self.fooled.shape))
            column[:, attack, served] = values
        if (relaxed := ledger.diagnostics.get("saif.relaxed_success")) is not None:
            changed = ledger.diagnostics["saif.relaxed_changed"]
            self.columns["relaxed_changed"][relaxed, attack, served.start] = changed[relaxed]
        if self._keeps_diagnostics:
            for name, values in ledger.diagnostics.items():
                self.diagnostics.setdefault(name, values)[wanted] = values[wanted]
        for code, images in ledger.flags.items():
            self.flag(code, images)
        self._searched[:, served] |= (wanted & ~ledger.flags[Code.NO_ROOM]).unsqueeze(1)
        self._proposed[:, served] |= ledger.proposed.unsqueeze(1)
        self._scores_moved[:, served] |= ledger.scores_moved.unsqueeze(1)

    def _add_examples(self, attack: int, ledger: Ledger) -> None:
        rows = ledger.found.nonzero().squeeze(1)
        batch, changed = self._batch.select(rows), ledger.examples.cpu()[rows]
        fits = torch.stack(
            [budget.allows(batch.images, changed, batch.region) for budget in self._budgets], 1
        )
        self.fooled[rows, attack] |= fits
        differs = (batch.images != changed).flatten(1)
        columns = {
            "example_row": rows,
            "example_attack": torch.full_like(rows, attack),
            "example_predicted": ledger.predicted[rows],
            "example_pixels": PIXEL.count(batch.images, changed),
            "example_values": differs.sum(1),
            "example_fits": fits,
            "edit_places": differs.nonzero()[:, 1].int(),
            "edit_values": changed.flatten(1)[differs],
        }
        self._examples.append(columns)

    def examples(self) -> dict[str, Tensor]:
        """The columns that describe the examples of all the searches."""
        return {name: torch.cat([search[name] for search in self._examples]) for name in self._examples[0]}

    def flag(self, code: Code, images: Tensor) -> None:
        self._flags[code] = images | self._flags.get(code, False)

    def findings(self) -> dict[Code, int]:
        """How many images met each fault."""
        unbroken = self._searched & ~self.fooled.any(1)
        long_enough = self.columns["passes"].sum(1) >= FLAT_AFTER_PASSES
        # Where gradients work, scores that stay put only show that a filter removes every change.
        had_gradients = self.columns["gradient_passes"].amax(1) >= FLAT_AFTER_PASSES
        flags = self._flags | {
            Code.NOT_SEARCHED: (unbroken & ~self._proposed).any(1),
            Code.FLAT_SCORES: (unbroken & long_enough & ~self._scores_moved & ~had_gradients).any(1),
        }
        return {code: int(images.sum()) for code, images in flags.items() if images.any()}
