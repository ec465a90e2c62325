"""Hard votes have no gradient, so a model that votes is searched through a copy with soft ones."""

import copy
import logging
from dataclasses import replace

from torch import Tensor

from fewpixels.classifier.health import Health, check_health
from fewpixels.classifier.isolation import Borrowed
from fewpixels.core.findings import Code
from fewpixels.voting.model import SOFT_ERROR, SoftVoting, votings_in

logger = logging.getLogger("fewpixels")


def with_soft_votes(health: Health, images: Tensor) -> Health:
    """With that copy as its surrogate. The model itself stays the judge."""
    classifier = health.classifier
    votings = votings_in(classifier.model)
    if not votings or health.codes & {Code.RANDOM_OUTPUTS, Code.BATCH_DEPENDENT}:
        return health
    try:
        softened = {id(each): SoftVoting(each.views, copy.deepcopy(each.network)).eval() for each in votings}
        copied = copy.deepcopy(classifier.model, softened)
        found = check_health(copied, Borrowed(copied), images, health.probe.device, classifier.chunks.size)
    except Exception as error:  # The user's own wrapper may raise anything. The findings then stay.
        logger.debug("Not searching on soft votes: %r", error)
        return health
    error_bound = max(SOFT_ERROR, float((found.logits - health.logits).abs().max()))
    # A leap that the copy shows too may come from the user's own wrapper, so that finding stays.
    mended = {Code.MISSING_GRADIENTS, Code.SCORES_JUMP} - found.codes
    codes = health.codes - mended if found.has_gradients else health.codes
    return replace(health, codes=codes, surrogate=replace(found, error=error_bound))
