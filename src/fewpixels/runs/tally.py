"""Collecting what each search of a few images found and spent, as the columns of a shard."""

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.findings import Code
from fewpixels.core.units import PIXEL
from fewpixels.runs.continuation import Columns, continued, still_late
from fewpixels.runs.misses import Misses
from fewpixels.runs.store.shard import CELLS, Shard, blank
from fewpixels.runs.tasks import Task
from fewpixels.search.ledger import Earlier, Ledger

# With fewer passes than this, unchanged scores may be chance.
FLAT_AFTER_PASSES = 20
# These say how a search ended, so a later one overrules them. Any other fault stays on record.
OVERRULED = (Code.NOT_EXHAUSTED, Code.ONE_UNIT_ONLY)


class Tally:
    """What the searches spent and measured, and their judged examples as sparse edits."""

    def __init__(self, batch: Batch, attacks: int, budgets: list[Budget], keeps_diagnostics: bool) -> None:
        count = len(batch.images)
        shape = count, attacks, len(budgets)
        self._batch, self._budgets, self._keeps_diagnostics = batch, budgets, keeps_diagnostics
        self.fooled = torch.zeros(shape, dtype=torch.bool)
        self._cells = {name: blank(name, shape) for name in CELLS}
        self._faults: dict[Code, Tensor] = {}
        """Each is images x attacks x budgets, like the cells."""
        no_rows = torch.zeros(0, dtype=torch.long)
        self._examples = [
            self._described(0, no_rows, batch.images[no_rows], no_rows, batch.images[no_rows, 0].bool())
        ]
        self._misses = Misses.none(batch.images.dtype)
        self._total_passes = torch.zeros(count, dtype=torch.long)
        self.seconds = torch.zeros(shape[1:], dtype=torch.float64)
        self.diagnostics: dict[str, Tensor] = {}

    def take_over(self, earlier: Shard, limits: list[int]) -> None:
        """Before any search: what is known of the first images. `limits` has each attack's new one."""
        known = slice(len(earlier.indices))
        self.fooled[known], self._total_passes[known] = earlier.fooled(), earlier.total_passes
        for name, column in self._cells.items():
            column[known] = getattr(earlier, name)
        for attack, limit in enumerate(limits):
            self._cells["fell_late"][:, attack] = still_late(self._of(attack), limit)
        for code, cells in zip(earlier.notes["faults"], earlier.faults.unbind(3), strict=True):
            self._fault(code)[known] = cells
        self._examples.append({name: getattr(earlier, name) for name in self._examples[0]})
        self._misses = Misses(earlier.miss_cells, earlier.miss_places, earlier.miss_values)
        self.seconds += earlier.search_seconds()

    def add(self, task: Task, start: Earlier | None, ledger: Ledger, seconds: float) -> None:
        """One search, which went on from `start` if that is given."""
        self.seconds[task.attack, task.served] += seconds
        self._add_examples(task.attack, start, ledger)
        self._add_measures(task, start, ledger)
        for code in OVERRULED:
            self._fault(code)[:, task.attack] &= ~task.cells
        for code, images in ledger.flags.items():
            self._fault(code)[:, task.attack] |= task.cells & images.unsqueeze(1)
        if (relaxed := ledger.diagnostics.get("saif.relaxed_success")) is not None:
            changed = ledger.diagnostics["saif.relaxed_changed"]
            self._cells["relaxed_changed"][relaxed, task.attack, task.served[0]] = changed[relaxed]
        if self._keeps_diagnostics:
            for name, values in ledger.diagnostics.items():
                self.diagnostics.setdefault(name, values)[task.wanted] = values[task.wanted]

    def keep_misses(self, task: Task, nearest: Tensor) -> None:
        """After `add`, for an attack that can go on from them."""
        replaced = torch.zeros_like(self.fooled)
        replaced[:, task.attack] = task.cells
        unbroken = task.cells & ~self.fooled[:, task.attack]
        kept = self._misses.outside(replaced)
        self._misses = kept.with_new(task.attack, unbroken, self._batch.images, nearest.cpu())

    def flag(self, code: Code, images: Tensor) -> None:
        self._fault(code)[images] = True

    def columns(self) -> Columns:
        """All that the searches give a shard, but for its notes."""
        misses = self._misses.outside(self.fooled)
        faults = [self._faults[code].unsqueeze(3) for code in self.faults()]
        return {
            **self._cells,
            # An example for one budget may also settle another, whose own search had failed.
            **{name: self._cells[name] * ~self.fooled for name in ("closing_in", "stopped_at")},
            **{name: torch.cat([search[name] for search in self._examples]) for name in self._examples[0]},
            "faults": torch.cat([self.fooled.new_zeros(*self.fooled.shape, 0), *faults], 3),
            "total_passes": self._total_passes,
            "miss_cells": misses.cells,
            "miss_places": misses.places,
            "miss_values": misses.values,
        }

    def faults(self) -> list[Code]:
        """Those that some search met, in the order of the column."""
        return sorted(code for code, cells in self._faults.items() if cells.any())

    def findings(self) -> dict[Code, int]:
        """How many images met each fault."""
        cells = self._cells
        searched = (cells["limits"] != 0) & ~self._fault(Code.NO_ROOM)
        unbroken = searched.any(1) & ~self.fooled.any(1)
        long_enough = cells["passes"].sum(1) >= FLAT_AFTER_PASSES
        # Where gradients work, scores that stay put only show that a filter removes every change.
        had_gradients = (cells["gradient_passes"] >= FLAT_AFTER_PASSES).any(1)
        flags = self._faults | {
            Code.NOT_SEARCHED: unbroken & ~cells["proposed"].any(1),
            Code.FLAT_SCORES: unbroken & long_enough & ~cells["scores_moved"].any(1) & ~had_gradients,
        }
        return {code: int(where.flatten(1).any(1).sum()) for code, where in flags.items() if where.any()}

    def _add_measures(self, task: Task, start: Earlier | None, ledger: Ledger) -> None:
        attack, served = task.attack, task.served
        old = {name: column[:, served] for name, column in self._of(attack).items()}
        paid = {
            "passes": ledger.passes,
            "gradient_passes": ledger.effort["gradients"],
            "score_passes": ledger.effort["scores"],
        }
        if start is not None:
            paid = {name: passes - getattr(start, name) for name, passes in paid.items()}
        self._total_passes += paid["passes"]
        new = {name: passes.unsqueeze(1) for name, passes in paid.items()}
        new |= ledger.convergence.measures(ledger.changed, [self._budgets[place].k for place in served])
        if start is not None:
            new = continued(old, new, self.fooled[:, attack, served], task.limit)
        # A search that spent nothing on an image has shown nothing new about it.
        measured = task.cells[:, served] & ((new["passes"] > 0) | (old["limits"] == 0))
        new["passes"] = old["passes"] + new["passes"]
        new["proposed"] = old["proposed"] | ledger.proposed.unsqueeze(1)
        new["scores_moved"] = old["scores_moved"] | ledger.scores_moved.unsqueeze(1)
        for name, values in new.items():
            self._cells[name][:, attack, served] = torch.where(measured, values, old[name]).to(CELLS[name])
        self._cells["limits"][:, attack][task.cells] = task.limit

    def _add_examples(self, attack: int, start: Earlier | None, ledger: Ledger) -> None:
        found = ledger.found
        if start is not None:
            found = found & (ledger.examples != start.examples).flatten(1).any(1).cpu()
        rows = found.nonzero().squeeze(1)
        examples, squares = ledger.examples.cpu()[rows], ledger.squares.cpu()[rows]
        columns = self._described(attack, rows, examples, ledger.predicted[rows], squares)
        found_at = ledger.convergence.first_within([budget.k for budget in self._budgets])[rows]
        first = columns["example_fits"] & ~self.fooled[rows, attack]
        self._cells["found_at"][rows, attack] = found_at.where(first, self._cells["found_at"][rows, attack])
        self.fooled[rows, attack] |= columns["example_fits"]
        self._examples.append(columns)

    def _described(
        self, attack: int, rows: Tensor, changed: Tensor, predicted: Tensor, squares: Tensor
    ) -> Columns:
        batch = self._batch.select(rows)
        fits = [budget.allows(batch.images, changed, batch.region, squares) for budget in self._budgets]
        differs = (batch.images != changed).flatten(1)
        return {
            "example_row": rows,
            "example_attack": torch.full_like(rows, attack),
            "example_predicted": predicted,
            "example_pixels": PIXEL.count(batch.images, changed),
            "example_values": differs.sum(1),
            "example_squares": squares.sum((1, 2)),
            "square_places": squares.flatten(1).nonzero()[:, 1].int(),
            "example_fits": torch.stack(fits, 1),
            "edit_places": differs.nonzero()[:, 1].int(),
            "edit_values": changed.flatten(1)[differs],
        }

    def _of(self, attack: int) -> Columns:
        return {name: column[:, attack] for name, column in self._cells.items()}

    def _fault(self, code: Code) -> Tensor:
        return self._faults.setdefault(code, torch.zeros_like(self.fooled))
