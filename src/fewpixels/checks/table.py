"""Every finding: what it means, its remedy, and what it does to the figures."""

from dataclasses import dataclass

from fewpixels.core.findings import Code, Trust


@dataclass(frozen=True)
class Row:
    message: str
    remedy: str | None = None
    """None if it was mended."""
    trust: Trust = Trust.SOUND
    reason: str = ""
    """For the headline, if it spoils the figures."""


_NO_GRADIENTS = "The gradient-free search took over, which needs many more passes."
_ADD_AUTO = "Add the attack 'auto'."

TABLE: dict[Code, Row] = {
    # The figures count images that were not properly attacked.
    Code.PARTIAL: Row(
        "They have not been attacked yet, and are in no figure.",
        "Repeat the run's command.",
        Trust.VOID,
        "the run is partial",
    ),
    Code.NO_ROOM: Row(
        "The budget allows no change at all, so unbroken says nothing about the model.",
        "Check that the region is not empty, and that eps is at least 1/255 for 8-bit images.",
        Trust.VOID,
        "some images were not really attacked",
    ),
    Code.NOT_SEARCHED: Row(
        "No attack tried an example, so unbroken says nothing about the model.",
        "Raise passes.",
        Trust.VOID,
        "some images were not really attacked",
    ),
    Code.JUDGE_DISAGREES: Row(
        "The judge rejected examples that clearly succeeded in the search.",
        "Search on the model itself (tuning 'off'), and check that it keeps no state between calls.",
        Trust.VOID,
        "the search and the judge saw different models",
    ),
    Code.UNSTABLE: Row(
        "An example fooled the model once but not a second time, so it was not counted.",
        "Check that the model is not random, keeps no state, and treats each image of a batch alone.",
        Trust.VOID,
        "the model's answers do not repeat",
    ),
    Code.WEIGHTS_DRIFTED: Row(
        "The model changed its own weights during the search, so another model than yours was attacked.",
        "Switch its adaptation off.",
        Trust.VOID,
        "the model changed during the search",
    ),
    # The run does not show that a search of full strength had settled.
    Code.EARLIER_SEARCH: Row(
        "They were attacked by a release before 0.7.0, whose search missed changes that slip past a filter.",
        "Run it again, in a new folder.",
        Trust.DOUBTFUL,
        "they come from an earlier, weaker search",
    ),
    Code.NO_FULL_SEARCH: Row(
        "They withstood only attacks that can fail quietly, such as a baseline, a generator or one method "
        "alone.",
        _ADD_AUTO,
        Trust.DOUBTFUL,
        "no search of full strength ran",
    ),
    Code.SHORT_SEARCH: Row(
        "They withstood only a short search.",
        "Raise passes.",
        Trust.DOUBTFUL,
        "the search was too short",
    ),
    Code.SHORT_WITHOUT_GRADIENTS: Row(
        "They were searched with few gradients or none, and for too few passes to make up for that.",
        "Give the model gradients, or raise passes.",
        Trust.DOUBTFUL,
        "the search had no gradients to follow",
    ),
    Code.MISLED: Row(
        "The gradients led nowhere, and the search without them had already come more than half way.",
        "Raise passes.",
        Trust.DOUBTFUL,
        "the gradients mislead, and the search without them was too short",
    ),
    Code.STILL_RISING: Row(
        "They fell only late in the search, or were about to fall when the passes ran out.",
        "Raise passes.",
        Trust.DOUBTFUL,
        "the search was still finding new examples when it ended",
    ),
    Code.RANDOM_OUTPUTS: Row(
        "The model's outputs are random. A success had to hold in 25 of 32 repeats, and the noise hinders "
        "the search.",
        "Switch the randomness off, and check that the model keeps no state between calls.",
        Trust.DOUBTFUL,
        "the model's outputs are random",
    ),
    Code.NAN_OUTPUTS: Row(
        "The model returned NaN. That never counts as a right answer or as a success.",
        "Make the model return finite scores for every image in [0, 1].",
        Trust.DOUBTFUL,
        "some scores were NaN",
    ),
    Code.FLAT_SCORES: Row(
        "The scores never moved during the search, so it had nothing to follow.",
        "Return logits, not hard labels or rounded scores, and check that the model uses its input.",
        Trust.DOUBTFUL,
        "the scores were flat, so the search had nothing to follow",
    ),
    Code.SCORES_JUMP: Row(
        "The model changes class in one leap, as after a hard vote, so its scores are no guide.",
        "Return the scores from before the vote or the threshold.",
        Trust.DOUBTFUL,
        "the scores do not show how near another class is",
    ),
    # These explain a weak search or an odd figure. What the search achieved is judged by the rows above.
    Code.MISSING_GRADIENTS: Row(
        f"Gradients are missing: the model cannot be differentiated. {_NO_GRADIENTS}",
        "Remove no_grad, detach or NumPy steps from the model.",
    ),
    Code.NOT_CONVERTED: Row(
        f"No copy of the ONNX model both has gradients and agrees with onnxruntime. {_NO_GRADIENTS}",
        "Also evaluate the float model that it was exported from.",
    ),
    Code.SCRIPT_AS_IT_IS: Row(
        "The TorchScript model could not be converted, as when it branches on the image. The search is a "
        "little weaker inside TorchScript.",
        "Evaluate its Python code.",
    ),
    Code.ZERO_GRADIENTS: Row(
        f"The gradient was zero. {_NO_GRADIENTS}",
        "Look for rounding, thresholds or saturation in the model.",
    ),
    Code.NAN_GRADIENTS: Row(
        f"The gradient held NaN or infinite values. {_NO_GRADIENTS}",
        "Look for a square root, logarithm or division at zero in the model.",
    ),
    Code.GRADIENTS_MISLEAD: Row(
        "They withstood a long search with gradients, and fell to the one without. The gradients mislead, as "
        "on many hardened models.",
        "Trust no figure from a gradient attack alone.",
    ),
    Code.DENSE_METHOD_CUT: Row(
        "A dense method was cut to k, which makes a weak sparse attack.",
        "Leave k free for this method, or use 'auto'.",
    ),
    Code.GENERATOR_MISMATCH: Row(
        "The generator was trained for another model, budget, region, image size, fit or scale, which "
        "makes it weaker.",
        "Train a generator for these settings.",
    ),
    Code.GENERATOR_ONLY: Row(
        "The only attack was a generator, which tries one example for each image.", _ADD_AUTO
    ),
    Code.ONE_UNIT_ONLY: Row(
        "The exhaustive attack changes one unit, whatever k allows.", "Use it at k = 1, and 'auto' beyond."
    ),
    Code.NOT_EXHAUSTED: Row(
        "The passes ran out before the exhaustive attack had tried every change.",
        "Raise passes to 2 for each value of an image, or to 8 for each RGB pixel if k counts pixels.",
    ),
    Code.SEVERAL_OUTPUTS: Row(
        "The model returns several tensors. The first was taken as the class scores.",
        "If that is wrong, wrap the model so that it returns the scores alone.",
    ),
    Code.NEAR_CHANCE: Row(
        "Clean accuracy is near chance.",
        "Likely causes: the class order differs from the model's (--classes), labels count from 1, or the "
        "standardisation (--mean, --std), size (--size, --fit) or --weights are not the model's own.",
    ),
    Code.LABELS_DISPLACED: Row(
        "Nearly all clean images of some class are taken for one other class, so its label may be wrong.",
        "See the report's table of classes. If the order is wrong, list the model's with --classes.",
    ),
    Code.TAKES_BGR: Row(
        "The model takes BGR, and tensors and arrays are given to it as they are.",
        "Put blue first, or read the images with fp.load_data.",
    ),
    Code.UNLABELLED: Row(
        "The images are unlabelled, so they were judged against the model's own predictions. The figures "
        "say how stable those are, and nothing about accuracy.",
        "Give labels to measure accuracy.",
    ),
    # These were mended.
    Code.TRAINING_MODE: Row("The model was in training mode. It was searched and judged in evaluation mode."),
    Code.PROBABILITIES: Row("The model returns probabilities. The search used the logits behind them."),
    Code.BATCH_DEPENDENT: Row(
        "The model's scores depend on the other images in the batch. Each image was run alone."
    ),
    Code.ADAPTS: Row("The model changes its own state as it runs. That was put back after each call."),
    Code.QUANTISED: Row(
        "The model is quantised. The search ran on a copy without its rounding, and the judge on the model."
    ),
    Code.STRAIGHT_THROUGH: Row(
        "A step before the model's first layer has no gradient. The search took the gradient at that layer."
    ),
}
