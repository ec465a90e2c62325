"""Made-up measurements of a search."""

from collections import Counter

import torch

from fewpixels.checks.evidence import Measured


def part(
    images=100,
    fooled=50,
    effort=(1000, 1000),
    late=0,
    by_scores=0,
    closing=0,
    closed=(0.5, 0),
    flagged=(),
    stopped_at=0,
    audited_at=0,
    proved=0,
):
    """One attack and one budget. The fooled images come first, and those about to fall or proved come last.

    `effort` is the passes with gradients and without. `closed` is the share of the margin that was closed
    in all, and by the gradient-free stage.
    """

    def first(count):
        return (torch.arange(images) < count).view(-1, 1, 1)

    def everywhere(value):
        return torch.full((images, 1, 1), value)

    return Measured(
        fooled=first(fooled),
        proved=first(proved).flip(0)[:, 0],
        gradient_passes=everywhere(effort[0]),
        score_passes=everywhere(effort[1]),
        fell_late=first(late),
        fell_to_scores=first(by_scores),
        closing_in=first(closing).flip(0),
        margin_closed=everywhere(float(closed[0])),
        closed_by_scores=everywhere(float(closed[1])),
        stopped_at=stopped_at * ~first(fooled),
        audited_at=everywhere(audited_at),
        fell_in_audit=first(fooled) & (audited_at > 0),
        flagged=Counter(dict(flagged)),
    )


def attacks(*parts):
    """Several attacks on the same images."""
    return _joined(parts, 1)


def budgets(*parts):
    """Several budgets for the same images."""
    return _joined(parts, 2)


def _joined(parts, axis):
    names = [name for name in vars(parts[0]) if name not in ("flagged", "proved")]
    columns = {name: torch.cat([getattr(part, name) for part in parts], axis) for name in names}
    proved = torch.cat([part.proved for part in parts], 1) if axis == 2 else parts[0].proved
    return Measured(**columns, proved=proved, flagged=sum((part.flagged for part in parts), Counter()))
