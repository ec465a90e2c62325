"""Sparse-RS for patches (Croce et al., 2022). docs/reference/attacks.md lists the departures."""

import torch
from torch import Tensor

from fewpixels.attacks.common.patches import Patches, drawn_places, moved_at_random, random_signs, room
from fewpixels.core.losses import Loss
from fewpixels.search.search import Search

# The share of a patch that a step recolours is halved once each of these shares of the passes is spent.
HALVINGS = 0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8
# So many steps make one move, untargeted and targeted. The first may go this share of the image's height.
MOVE_EVERY = {False: 4, True: 10}
FIRST_REACH = 0.75


def search_patches(search: Search, alpha: float, loss_name: Loss) -> None:
    k, unit = search.k, search.budget.unit_type
    places = drawn_places(room(search), search.random(k))
    state = Patches(places, random_signs(search, k, unit.area), torch.ones_like(places).bool())._asdict()
    state["loss"] = torch.full_like(search.progress, torch.inf)
    # Single channels take over half way from the first step that recolours a single pixel.
    shares = (at for number, at in enumerate((0, *HALVINGS)) if alpha / 2**number * unit.area < 4)
    channels_from = (1 + next(shares, 1)) / 2

    for step in search.steps(state):
        best = Patches(state["places"], state["amounts"], state["held"])
        chosen = torch.arange(k, device=places.device) == (search.random(1) * k).long()
        if step % MOVE_EVERY[search.targeted] == 0:
            trial = best._replace(places=_moved(search, best.places).where(chosen, best.places))
        else:
            recoloured = _recoloured(search, best.amounts, alpha, search.progress > channels_from)
            trial = best._replace(amounts=recoloured.where(chosen.view(-1, 1, k, 1), best.amounts))
        images, squares = trial.proposal(search)
        loss = search.propose(images, loss=loss_name, squares=squares)
        state.update(trial.where(loss <= state["loss"], best)._asdict(), loss=loss.minimum(state["loss"]))


def _moved(search: Search, places: Tensor) -> Tensor:
    reach = (FIRST_REACH * (1 - search.progress) * search.image_shape[1]).long().clamp(min=1).unsqueeze(1)
    return moved_at_random(search, places, reach)


def _recoloured(search: Search, amounts: Tensor, alpha: float, one_channel: Tensor) -> Tensor:
    """A random square within the patch gets one colour, or has one channel turned over."""
    side, groups = search.budget.unit_type.side, amounts.shape[1]
    halvings = (search.progress.unsqueeze(1) > search.progress.new_tensor(HALVINGS)).sum(1, keepdim=True)
    size = (side * (alpha / 2**halvings).sqrt()).long().clamp(min=1)
    top, left = (search.random(2) * (side - size + 1)).long().split(1, dim=1)
    cells = torch.arange(side**2, device=amounts.device)
    down, across = cells // side - top, cells % side - left
    inside = (torch.minimum(down, across) >= 0) & (torch.maximum(down, across) < size)

    channel = torch.arange(groups, device=amounts.device) == (search.random(1) * groups).long()
    turned = amounts * (1 - 2 * channel.view(-1, groups, 1, 1).to(amounts.dtype))
    colour = random_signs(search, 1, 1)
    # A single pixel must get another colour than it has.
    unchanged = (colour == amounts).all(1, keepdim=True) & (size == 1).view(-1, 1, 1, 1)
    new = torch.where(one_channel.view(-1, 1, 1, 1) | unchanged, turned, colour)
    return new.where(inside.view(-1, 1, 1, side**2), amounts)
