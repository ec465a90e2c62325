"""The nearest misses of unbroken images, kept so that a later search can start from them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Misses:
    """One row for each changed value. A miss belongs to a *cell*: an image, an attack and a budget."""

    cells: Tensor
    """Three columns: the image's row in the shard, and the positions of the attack and the budget."""
    places: Tensor
    """Indices into the flat C x H x W image."""
    values: Tensor

    @classmethod
    def none(cls, dtype: torch.dtype) -> Self:
        cells = torch.zeros(0, 3, dtype=torch.int)
        return cls(cells, torch.zeros(0, dtype=torch.int), torch.zeros(0, dtype=dtype))

    def outside(self, cells: Tensor) -> Self:
        """Less those in this mask of images x attacks x budgets."""
        kept = ~cells[*self.cells.T]
        return type(self)(self.cells[kept], self.places[kept], self.values[kept])

    def with_new(self, attack: int, among: Tensor, clean: Tensor, nearest: Tensor) -> Self:
        """Each image's miss goes under its largest budget in `among`, a mask of images x budgets."""
        rows, places = ((nearest != clean).flatten(1) & among.any(1, keepdim=True)).nonzero().T
        cells = torch.stack([rows, torch.full_like(rows, attack), last_true(among)[rows]], 1)
        return type(self)(
            torch.cat([self.cells, cells.int()]),
            torch.cat([self.places, places.int()]),
            torch.cat([self.values, nearest.flatten(1)[rows, places]]),
        )

    def images(self, attack: int, among: Tensor, clean: Tensor) -> Tensor:
        """Each image's miss at the largest budget in `among` that has one, or else the clean image."""
        rows, attacks, budgets = self.cells.long().T
        usable = (attacks == attack) & among[rows, budgets]
        has_one = torch.zeros_like(among).index_put((rows[usable], budgets[usable]), torch.tensor(True))
        chosen = usable & (budgets == last_true(has_one)[rows])
        edits = rows[chosen], self.places[chosen].long()
        return clean.flatten(1).index_put(edits, self.values[chosen]).view_as(clean)


def last_true(mask: Tensor) -> Tensor:
    """For each row, the last column that is set, or 0."""
    return (mask * torch.arange(mask.shape[1])).amax(1)
