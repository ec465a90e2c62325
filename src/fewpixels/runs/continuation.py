"""What two searches of the same images measured, taken as one. It errs towards doubt."""

import torch
from torch import Tensor

from fewpixels.runs.store.shard import OWN_LIMIT
from fewpixels.search.pacing import DEFAULT_PASSES

# What was late in a search is early in one so many times as long. A few more passes settle nothing.
OUTGROWN = 2

Columns = dict[str, Tensor]
"""By the names in a shard."""


def continued(old: Columns, new: Columns, fooled: Tensor, limit: int) -> Columns:
    """For cells that were unbroken after `old`. The passes in `new` are the added ones alone."""
    all_late = ~_outgrows(limit, old["passes"])
    return new | {
        "gradient_passes": old["gradient_passes"] + new["gradient_passes"],
        "score_passes": old["score_passes"] + new["score_passes"],
        "fell_late": new["fell_late"] | (fooled & all_late),
        "closing_in": new["closing_in"] | (old["closing_in"] & all_late),
        "margin_closed": torch.maximum(old["margin_closed"], new["margin_closed"]),
        "closed_by_scores": old["closed_by_scores"] + new["closed_by_scores"],
        "audited_at": torch.maximum(old["audited_at"], new["audited_at"]),
    }


def still_late(old: Columns, limit: int) -> Tensor:
    """Of the cells that fell late: those that stay so, now that the unbroken ones get `limit`."""
    length = torch.where(old["limits"] == OWN_LIMIT, old["passes"].clamp(min=DEFAULT_PASSES), old["limits"])
    return old["fell_late"] & ~_outgrows(limit, length)


def _outgrows(limit: int, passes: Tensor) -> Tensor:
    return OUTGROWN * passes <= (DEFAULT_PASSES if limit == OWN_LIMIT else limit)
