"""Whether a loaded model's vote proves anything. Nothing here takes a file's word for it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fewpixels.classifier.internals import may_have_hooks
from fewpixels.classifier.precision import true_float32
from fewpixels.classifier.prepared import PreparedModel
from fewpixels.classifier.wrapper import Classifier
from fewpixels.core.errors import InputError, notes
from fewpixels.core.findings import Code
from fewpixels.core.randomness import image_keys, uniform
from fewpixels.models.model import Model
from fewpixels.voting.model import ByView, Voting, count_votes, votings_in
from fewpixels.voting.radius import radius_of, rounding_of
from fewpixels.voting.views import Views

HOW_TO_TRAIN = "fewpixels train certified DATA --k 7 --out FILE"
# Of the lead that a view needs to count as sure, its scores may move by this share between two calls.
MOST_DRIFT = 0.25


class Proof(NamedTuple):
    """One entry for each image."""

    predicted: Tensor
    radius: Tensor
    """So many pixels may change while the predicted class leads alone. This is the certificate."""
    radius_with_ties: Tensor
    """The same or one more, where the judge would give the class a tie. No search can succeed within it."""


@dataclass(frozen=True)
class Certifier:
    """A model that has passed the checks in `certifier_for`."""

    classifier: Classifier
    voting: Voting
    device: torch.device

    def certify(self, images: Tensor, allow_for_rounding: bool = True) -> Proof:
        """One pass for each image."""

        def run(chunk: Tensor) -> Proof:
            votes, scores = self.call(chunk.to(self.device))
            predicted = votes.argmax(1)
            radii = (radius_of(scores, predicted, allow_for_rounding, ties) for ties in (False, True))
            return Proof(predicted, *radii)

        return Proof(*(column.cpu() for column in self.classifier.chunks.map(run, images)))

    @property
    def by_view(self) -> ByView:
        return ByView(self.voting.views, lambda images: self.classifier.chunks.map(self.call, images)[1])

    @torch.no_grad()
    def call(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The model's own output, and the N x views x classes scores that its network gave in that call."""
        seen: list[Tensor] = []
        with true_float32(), self.voting.network.register_forward_hook(lambda *call: seen.append(call[2])):
            votes = self.classifier.model(self.classifier.feed(images))
        return votes, seen[0].unflatten(0, (len(images), -1))


def voting_of(model: object) -> Voting:
    """Refuses any model but a vote with nothing around it, other than a standardisation of each value."""
    if not votings_in(model):
        raise InputError(
            "This model has no certificate: only one that votes over disjoint views does. Make one with "
            f"`{HOW_TO_TRAIN}`, or fp.train_certified. With --teacher MODEL it learns from yours too."
        )
    # By exact type, since a subclass may do anything.
    voting = model.network if type(model) is Model else model
    if not (isinstance(model, nn.Module) and type(voting) is Voting and type(voting.views) is Views):
        raise _refusal("it is wrapped in other code, which may mix its views")
    if may_have_hooks(model) or any("forward" in vars(module) for module in model.modules()):
        raise _refusal("it has hooks or a replaced forward method, which may mix its views")
    if any(isinstance(layer, _BatchNorm) and layer.running_mean is None for layer in model.modules()):
        raise _refusal("its batch norm uses each batch's own statistics, which mixes its views")
    return voting


def certifier_for(prepared: PreparedModel) -> Certifier:
    """Raises `InputError`, with the cause, unless one changed pixel can spoil only one vote."""
    health = prepared.health
    certifier = Certifier(health.classifier, voting_of(health.classifier.model), prepared.device)
    if Code.TRAINING_MODE in health.codes:
        raise _refusal("it is in training mode, where batch norm mixes its views. Call model.eval()")
    if health.codes & {Code.RANDOM_OUTPUTS, Code.BATCH_DEPENDENT, Code.ADAPTS}:
        raise _refusal("its answer for an image does not repeat")
    _check_views_apart(certifier, health.probe[:1])
    return certifier


def certifier_if_any(prepared: PreparedModel) -> Certifier | None:
    """For an attack, which needs none."""
    if not votings_in(prepared.health.classifier.model):
        return None
    try:
        return certifier_for(prepared)
    except InputError as error:
        notes.warning("fewpixels: %s It is attacked like any other.", error)
        return None


def _check_views_apart(certifier: Certifier, image: Tensor) -> None:
    """Spoil every pixel outside some views, and see that those views keep their scores.

    The spoilt views are those with a 0, and then a 1, in each bit of their number. So for any two views, some
    trial spoils the first and keeps the second. NaN shows the faintest leak through arithmetic, and noise one
    through a comparison.
    """
    views = certifier.voting.views
    bits = torch.arange(views.count) >> torch.arange((views.count - 1).bit_length()).unsqueeze(1) & 1
    kept_views = torch.cat([bits == 0, bits == 1])
    owners = views.owners()
    noise = uniform(image_keys(image, 0), *image.shape[1:]).round().to(image)
    expected = certifier.call(image)[1]
    drift = MOST_DRIFT * rounding_of(expected)[0]
    for kept in kept_views:
        pixels = (kept[owners] & (owners >= 0)).to(image.device)
        spoilt = [image.where(pixels, torch.nan), image.where(pixels, noise)]
        # An image that is all NaN shows a leak between the images of a batch too.
        votes, scores = certifier.call(torch.cat([*spoilt, image * torch.nan]))
        same = (scores[:2] - expected).abs().amax(2) <= drift
        if not same[:, kept.to(same.device)].all():
            raise _refusal("a view's scores are not finite, or change with pixels outside that view")
        if not torch.equal(votes, count_votes(scores)):
            raise _refusal("its output is not the count of its views' votes")


def _refusal(cause: str) -> InputError:
    return InputError(f"This model votes, but cannot be certified: {cause}.")
