"""Collecting what each search of a few images found and spent, as the columns of a shard."""

from collections import defaultdict

import torch
from torch import Tensor

from fewpixels.core.batch import Batch
from fewpixels.core.budget import Budget
from fewpixels.core.findings import Code
from fewpixels.core.units import PIXEL
from fewpixels.runs.goals import Start
from fewpixels.search.ledger import Ledger

# With fewer passes than this, unchanged scores may be chance.
FLAT_AFTER_PASSES = 20


class Tally:
    def __init__(self, begun: Start, attacks: int, budgets: list[Budget]) -> None:
        count, self._budgets = len(begun.attacked), budgets
        self.fooled = torch.zeros(count, attacks, len(budgets), dtype=torch.bool)
        zeros = self.fooled.long()
        self.columns = {
            **{name: zeros.clone() for name in ("passes", "gradient_passes", "score_passes")},
            **{name: zeros.bool() for name in ("fell_late", "fell_to_scores", "closing_in")},
            **{name: zeros.float() for name in ("margin_closed", "closed_by_scores")},
            "relaxed_changed": zeros - 1,
        }
        self.spent = torch.zeros(count, dtype=torch.long)
        self.diagnostics: dict[str, Tensor] = {}
        self.flags: defaultdict[Code, Tensor] = defaultdict(lambda: torch.zeros(count, dtype=torch.bool))
        self.flags[Code.NAN_OUTPUTS] = begun.predicted < 0
        # Images x budgets, by any attack.
        self._searched, self._proposed, self._moved = (zeros[:, 0].bool() for _ in range(3))

    def add(self, attack: int, places: slice, wanted: Tensor, ledger: Ledger, fits: Tensor) -> None:
        """One search for the budgets at `places`. `fits` says which budgets allow each of its examples."""
        ks = [budget.k for budget in self._budgets[places]]
        self.fooled[ledger.found, attack] |= fits
        self.spent += ledger.passes
        closed, by_scores = ledger.margin_closed(ks)
        for name, values in {
            "passes": ledger.passes.unsqueeze(1),
            "gradient_passes": ledger.effort["gradients"].unsqueeze(1),
            "score_passes": ledger.effort["scores"].unsqueeze(1),
            "fell_late": ledger.fell_under(Code.STILL_RISING, ks),
            "fell_to_scores": ledger.fell_under(Code.GRADIENTS_MISLEAD, ks),
            "closing_in": ledger.closing_in(ks),
            "margin_closed": closed,
            "closed_by_scores": by_scores,
        }.items():
            self.columns[name][:, attack, places] = values
        if (raw := ledger.diagnostics.get("saif.relaxed_success")) is not None:
            changed = ledger.diagnostics["saif.relaxed_changed"]
            self.columns["relaxed_changed"][raw, attack, places.start] = changed[raw]
        for name, values in ledger.diagnostics.items():
            self.diagnostics.setdefault(name, values)[wanted] = values[wanted]
        for code, flagged in ledger.flags.items():
            self.flags[code] |= flagged
        self._searched[:, places] |= (wanted & ~ledger.flags[Code.NO_ROOM]).unsqueeze(1)
        self._proposed[:, places] |= ledger.proposed.unsqueeze(1)
        self._moved[:, places] |= ledger.scores_moved.unsqueeze(1)

    def findings(self) -> dict[Code, int]:
        """How many images met each fault."""
        unbroken = self._searched & ~self.fooled.any(1)
        long_enough = self.columns["passes"].sum(1) >= FLAT_AFTER_PASSES
        # Where gradients work, scores that stay put only show that a filter removes every change.
        guided = self.columns["gradient_passes"].amax(1) >= FLAT_AFTER_PASSES
        flags = self.flags | {
            Code.NOT_SEARCHED: (unbroken & ~self._proposed).any(1),
            Code.FLAT_SCORES: (unbroken & long_enough & ~self._moved & ~guided).any(1),
        }
        return {code: int(flagged.sum()) for code, flagged in flags.items() if flagged.any()}


class Examples:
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
            "example_pixels": PIXEL.count(batch.images, changed),
            "example_values": differs.sum(1),
            "example_fits": fits,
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
