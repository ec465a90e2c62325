"""Checks that find a model on which an attack would fail quietly, and mend what they can."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fewpixels.classifier import outputs
from fewpixels.classifier.gradients.smoothing import uncompiled
from fewpixels.classifier.gradients.straight_through import StraightThrough
from fewpixels.classifier.isolation import Borrowed, generator_states
from fewpixels.classifier.precision import true_float32
from fewpixels.classifier.wrapper import Chunks, Classifier
from fewpixels.core.errors import InputError, as_input_error, one_line
from fewpixels.core.findings import Code
from fewpixels.core.judge import magnitude, margin_of
from fewpixels.core.losses import loss_of
from fewpixels.core.randomness import image_keys, uniform

PROBE_IMAGES = 2
RANDOMNESS_REPEATS = 64
# So many bisections leave a smooth model a tiny step. A leap covers this share of the whole way.
BOUNDARY_STEPS = 9
JUMP_SHARE = 0.4
# A median filter or JPEG leaves noise more alike than this, and a shift, a flip or swapped channels less.
LEAST_RESEMBLANCE = 0.2
probe_loss = partial(loss_of, name="ce", targeted=False)


@dataclass(frozen=True)
class Health:
    """What a few trial calls showed of a model."""

    classifier: Classifier
    codes: set[Code]
    """Its findings."""
    probe: Tensor
    """Clean images; one with specks, as a search makes them; and a dim one, unlike the rest of its batch."""
    logits: Tensor
    gradient: Tensor
    """Of `probe_loss` on the probe, for each image's top class."""
    surrogate: "Health | None" = None
    """Of the surrogate, where the search cannot work on the model itself: a graph, or a vote."""
    error: float = 0.0
    """A surrogate's largest gap from the model's own logits on the probe."""

    @property
    def searched(self) -> "Health":
        return self.surrogate or self

    @property
    def has_gradients(self) -> bool:
        return Code.MISSING_GRADIENTS not in self.codes and bool(self.gradient.nan_to_num(0, 0, 0).any())


@true_float32()
def check_health(
    model: outputs.Model, borrowed: Borrowed, images: Tensor, device: torch.device, chunk_size: int
) -> Health:
    probe = _probe(images[:PROBE_IMAGES].to(device))
    shape = " x ".join(map(str, probe.shape))
    with as_input_error(
        f"The model fails on a batch of {shape} (N x C x H x W) on {device}; check the size and channels"
    ):
        classifier, codes = _read_outputs(model, borrowed, probe, chunk_size)
        logits, repeats = _repeated(classifier, probe)
        if not repeats:
            # It may only keep some state outside its weights. Then it repeats if that is put back each time.
            borrowed.restore()
            restoring = replace(classifier, after_call=borrowed.restore)
            restored_logits, repeats = _repeated(restoring, probe)
            if repeats:
                classifier, logits = restoring, restored_logits
                codes.add(Code.ADAPTS)
        if not repeats:
            codes.add(Code.RANDOM_OUTPUTS)
        elif not agree(logits[-1:], classifier.logits(probe[-1:]), _batch_tolerance(classifier)):
            codes.add(Code.BATCH_DEPENDENT)
            classifier.chunks.size = 1
        if repeats and _scores_jump(classifier, probe):
            codes.add(Code.SCORES_JUMP)
    if borrowed.was_training:
        codes.add(Code.TRAINING_MODE)

    classifier, gradient = _differentiated(classifier, probe, logits)
    if not _is_useful(gradient) and _can_go_straight_through(classifier, probe):
        bypassing, bypassed_gradient = _differentiated(
            replace(classifier, straight_through=True), probe, logits
        )
        if _is_useful(bypassed_gradient):
            classifier, gradient = bypassing, bypassed_gradient
            codes.add(Code.STRAIGHT_THROUGH)
    if gradient is None:
        codes.add(Code.MISSING_GRADIENTS)
        classifier, gradient = replace(classifier, differentiable=False), torch.zeros_like(probe)
    return Health(classifier, codes, probe, logits, gradient)


def _probe(clean: Tensor) -> Tensor:
    draws = uniform(image_keys(clean[:1], 0), *clean.shape[1:])
    specks = min(0.25, 16 / clean[0].numel())
    speckled = clean[:1].masked_fill(draws < specks, 0).masked_fill(draws > 1 - specks, 1)
    return torch.cat([clean, speckled, 0.25 + clean[-1:] / 4])


def _differentiated(
    classifier: Classifier, probe: Tensor, logits: Tensor
) -> tuple[Classifier, Tensor | None]:
    """The first way of calling it that gives a gradient, and that gradient."""
    for way in (classifier, replace(classifier, unblocked=True)):
        try:
            return way, way.gradient(probe, logits.argmax(1), probe_loss)[1]
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            classifier.after_call()
            if isinstance(error, NotImplementedError) and probe.device.type not in ("cpu", "cuda"):
                raise InputError(
                    f"The model's gradient needs an operator that {probe.device} lacks. Choose the device "
                    f"cpu ({one_line(error)})"
                ) from error
    return classifier, None


def _is_useful(gradient: Tensor | None) -> bool:
    return gradient is not None and bool(gradient.isfinite().all() and gradient.flatten(1).any(1).all())


def _repeated(classifier: Classifier, probe: Tensor) -> tuple[Tensor, bool]:
    """The logits, and whether they are the same each time."""
    before = generator_states(probe.device)
    logits = classifier.logits(probe)
    # A model that draws random numbers may act on them only now and then.
    repeats = 1 if generator_states(probe.device) == before else RANDOMNESS_REPEATS
    return logits, all(agree(logits, classifier.logits(probe), 1e-5) for _ in range(repeats))


def _scores_jump(classifier: Classifier, probe: Tensor) -> bool:
    """Whether the class changes in one leap that the scores do not foretell, as after a hard vote.

    It closes in on the boundary between the first image and one of another class. Specks are avoided, since
    a detector may rightly leap at those.
    """
    first = probe[:1]
    ends = torch.cat(
        [first, probe[1:-2], probe[-1:], 1 - first, torch.zeros_like(first), torch.ones_like(first)]
    )
    logits = classifier.logits(ends)
    first_class = logits[:1].argmax(1)
    margins = margin_of(logits, first_class.expand(len(ends)), targeted=False)
    if not (margins > 0).any():
        return False
    other = (margins > 0).byte().argmax()
    # Each value has its own turn, or a model that rounds its input would leap on a flat image.
    turn = torch.linspace(0, 1, first.numel()).to(first).view_as(first)
    last, low, high = ends[other], 0.0, 2.0
    margin_before, margin_after = margins[0], margins[other]
    for _ in range(BOUNDARY_STEPS):
        middle = (low + high) / 2
        between = classifier.logits(first.lerp(last, (middle - turn).clamp(0, 1)))
        margin = margin_of(between, first_class, targeted=False)[0]
        if margin > 0:
            high, margin_after = middle, margin
        else:
            low, margin_before = middle, margin
    return bool(margin_after - margin_before > JUMP_SHARE * (margins[other] - margins[0]))


def _can_go_straight_through(classifier: Classifier, probe: Tensor) -> bool:
    """Whether a change of the input reaches the first layer in the same place and channel."""
    noise = uniform(image_keys(probe[:1], 0), *probe.shape[1:]).to(probe.dtype) - 0.5
    pair, reached = (probe[:1], (probe[:1] + noise / 2).clamp(0, 1)), []
    for images in pair:
        with uncompiled(), StraightThrough(images) as first_layer:
            classifier.scores(images)
        if first_layer.reached is None:
            return False
        reached.append(first_layer.reached.view_as(images))
    sent, arrived = ((after - before)[0].flatten(1).float() for before, after in (pair, reached))
    return bool((torch.cosine_similarity(sent, arrived) > LEAST_RESEMBLANCE).all())


def scores_of(model: outputs.Model, borrowed: Borrowed, images: Tensor) -> Tensor:
    """In one call, with a second column for a single output."""
    return outputs.two_sided(outputs.scores_in(_first_call(model, borrowed, images, 1)[1], len(images)))


def _batch_tolerance(classifier: Classifier) -> float:
    """Kernels differ with the batch size."""
    return max(5e-3, 4 * torch.finfo(classifier.dtype).eps)


def agree(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Whether two sets of logits are the same, up to a share of their size."""
    scale = float(magnitude(first).max())
    return torch.allclose(first, second, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


@torch.no_grad()
def _first_call(
    model: outputs.Model, borrowed: Borrowed, probe: Tensor, chunk_size: int
) -> tuple[Classifier, object, outputs.LastSquash]:
    """Learn the model's precision, and take over the modules that it calls."""

    def call(unknown_dtype: torch.dtype) -> tuple[Classifier, object, outputs.LastSquash]:
        weights = [tensor for tensor in borrowed.tensors() if tensor.is_floating_point() and tensor.ndim]
        dtype = max(weights, key=Tensor.numel).dtype if weights else unknown_dtype
        classifier = Classifier(model, dtype, Chunks(chunk_size))
        # The compiler cannot trace these two.
        with uncompiled(), borrowed.watching(), outputs.LastSquash() as squash:
            return classifier, model(classifier.feed(probe)), squash

    try:
        return call(torch.float32)
    except RuntimeError:
        # A plain function shows its precision only by failing, or through the modules that it just called.
        return call(probe.dtype)


@torch.no_grad()
def _read_outputs(
    model: outputs.Model, borrowed: Borrowed, probe: Tensor, chunk_size: int
) -> tuple[Classifier, set[Code]]:
    """Learn what the model takes and what it returns."""
    classifier, output, squash = _first_call(model, borrowed, probe, chunk_size)
    codes = {Code.SEVERAL_OUTPUTS} if outputs.is_ambiguous(output) else set()
    if borrowed.restore():
        classifier = replace(classifier, after_call=borrowed.restore)
        codes.add(Code.ADAPTS)
    scores = outputs.scores_in(output, len(probe))
    boundary = 0.5
    if squash.made(scores):
        reader = outputs.logits_before_squash
    elif squash.made(scores.exp()):
        reader, boundary = outputs.logits_before_squash, math.log(0.5)
    elif _are_probabilities(classifier, probe, scores):
        reader = outputs.logits_from_probabilities
    else:
        return classifier, codes
    return replace(classifier, read_logits=reader, boundary=boundary), codes | {Code.PROBABILITIES}


def _are_probabilities(classifier: Classifier, probe: Tensor, scores: Tensor) -> bool:
    if scores.isnan().all() or ((scores < 0) | (scores > 1)).any():
        return False
    if scores.shape[1] > 1:
        return not ((scores.sum(1) - 1).abs() > 0.01).any()
    # One logit can lie in [0, 1] by chance, but it does not stay there for far wilder input.
    wild = 1000 * (2 * uniform(image_keys(probe, 0), *probe.shape[1:]) - 1)
    with suppress(AssertionError, ValueError, RuntimeError):
        scores = classifier.scores(torch.cat([wild, -wild]))
    return not ((scores < 0) | (scores > 1)).any()
