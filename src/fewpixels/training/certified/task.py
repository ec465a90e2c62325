"""Training one network on random views. It starts on several layouts, and goes on with the best."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cached_property
from math import ceil

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewpixels.core.batch import Batch
from fewpixels.models.model import Model, ModelSource, Network
from fewpixels.models.model_file import Card
from fewpixels.training import loop
from fewpixels.training.muon import Muon
from fewpixels.training.precision import mixed_precision
from fewpixels.voting.model import count_votes, score_views
from fewpixels.voting.radius import radius_of
from fewpixels.voting.views import Views

# Views of one image teach much the same, but reading and augmenting an image for each would cost more.
VIEWS_PER_IMAGE = 2
# The layout is chosen at the first validation after this share of the training.
CHOOSE_AT = 0.25
# Layouts and epochs are compared at the counts within this share of k.
NEAR_K = 0.2
LABEL_SMOOTHING = 0.1
# A teacher's softened answer makes up this share of the target.
TEACHER_SHARE, TEACHER_TEMPERATURE = 0.5, 2.0
# Held-out images are split a few at a time, since each becomes many views.
IMAGES_AT_ONCE = 16

Teacher = Callable[[Tensor], Tensor]


class CertifiedTask(loop.Task):
    network: Model
    choice: Tensor
    """The chosen layout's place among them, or -1."""

    def __init__(
        self,
        network: nn.Module,
        card: Card,
        layouts: list[Views],
        k: int,
        teacher: Teacher | None,
        bfloat16: bool,
        pretrained: bool,
    ) -> None:
        super().__init__()
        if not pretrained:
            self.optimizer_type = Muon
        self.network = Model(Network(network, **card.settings), ModelSource("in training"))
        self.register_buffer("choice", torch.tensor(0 if len(layouts) == 1 else -1))
        self._layouts, self._k, self._teacher, self._bfloat16 = layouts, k, teacher, bfloat16
        self._progress = 0.0

    @property
    def view_network(self) -> nn.Module:
        return self.network.get_submodule("network")

    @cached_property
    def in_use(self) -> list[Views]:
        """First read after any resume, and then kept, so that no step waits for the device."""
        return self._layouts if self.choice < 0 else [self._layouts[int(self.choice)]]

    def forward(self, batch: Batch, progress: float) -> Tensor:
        self._progress, device = progress, batch.images.device
        layout = self.in_use[int(torch.randint(len(self.in_use), ()))]
        drawn = torch.rand(len(batch), layout.count, device=device).argsort(1)[:, :VIEWS_PER_IMAGE]
        rows = torch.arange(len(batch), device=device).unsqueeze(1)
        views = layout.split(self.network.standardised(batch.images))[rows, drawn].flatten(0, 1)
        with mixed_precision(device) if self._bfloat16 else nullcontext():
            scores = self.view_network(views).float()
        target = F.one_hot(batch.labels, scores.shape[1]).float()
        if self._teacher is not None:
            softened = (self._teacher(batch.images).float() / TEACHER_TEMPERATURE).softmax(1)
            # An image on which the teacher gives NaN keeps its label alone.
            target = target.lerp(softened.where(softened.isfinite(), target), TEACHER_SHARE)
        targets = target.repeat_interleave(drawn.shape[1], 0)
        return F.cross_entropy(scores, targets, label_smoothing=LABEL_SMOOTHING)

    def validate(self, batches: Iterable[Batch]) -> loop.Metrics:
        radii = torch.cat(
            [torch.stack([self._radii(views, each) for views in self.in_use]) for each in batches], 1
        )
        # Certified accuracy at each count, and its mean over those around k, which is less noisy.
        reach = ceil(self._k * NEAR_K)
        curves = (radii.unsqueeze(2) >= torch.arange(self._k + reach + 1)).double().mean(1)
        merits = curves[:, self._k - reach :].mean(1)
        best, tried = int(merits.argmax()), self.in_use
        if self.choice < 0 and self._progress >= CHOOSE_AT:
            self.choice.fill_(best)
            self.in_use = [tried[best]]
        return {
            "views": tried[best].count,
            "accuracy": float(curves[best, 0]),
            "certified_accuracy": float(curves[best, self._k]),
            # An epoch from before the choice is never kept.
            "merit": float(merits[best]) if len(self.in_use) == 1 else -1,
        }

    def describe(self, metrics: loop.Metrics) -> str:
        return describe_metrics(metrics, self._k)

    def scores(self, views: Views, images: Tensor) -> Tensor:
        """N x views x classes, as in the finished model."""
        return score_views(views, self.view_network, self.network.standardised(images))

    def _radii(self, views: Views, batch: Batch) -> Tensor:
        """-1 where the vote is wrong."""
        scores = torch.cat([self.scores(views, part) for part in batch.images.split(IMAGES_AT_ONCE)])
        right = count_votes(scores).argmax(1) == batch.labels
        return radius_of(scores, batch.labels).where(right, -1).cpu()


def describe_metrics(metrics: loop.Metrics, k: int) -> str:
    return (
        f"held-out accuracy {metrics['accuracy']:.1%}, and {metrics['certified_accuracy']:.1%} certified at "
        f"k = {k}, with {metrics['views']} views"
    )
