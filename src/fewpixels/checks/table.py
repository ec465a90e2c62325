"""Every finding: what it means, its remedy, and what it does to the figures."""

from dataclasses import dataclass

from fewpixels.core.findings import Code, Trust
from fewpixels.core.judge import VOTES, VOTES_TO_FOOL


@dataclass(frozen=True)
class Threshold:
    """A finding that a few images meet on any model is reported only above both of these."""

    share: float
    """Of the attacked images, at one budget."""
    lower_end: float
    """Of that share's 95% interval, so that bad luck in a small sample raises no alarm."""


@dataclass(frozen=True)
class Row:
    message: str
    """What it means. Unless it concerns the whole run, it follows a count such as "20 images: "."""
    remedy: str | None = None
    """None if fewpixels mended the fault itself."""
    trust: Trust = Trust.SOUND
    """The best verdict that a run with this finding can have."""
    reason: str = ""
    """Completes "The figures are doubtful: " or "The figures are void: "."""
    rerun_helps: bool = False
    """Whether another run of `auto` can settle the figures, with no change to the model or the budget."""
    threshold: Threshold | None = None


_NO_GRADIENTS = "The gradient-free search took over, which needs many more passes."
_ADD_AUTO = "Add the attack 'auto'."

TABLE: dict[Code, Row] = {
    # Void: some images are missing, or count as unbroken although the attack on them is known to have failed.
    Code.PARTIAL: Row(
        "Not finished yet, and so left out of the figures.",
        "Repeat the run's command to resume it.",
        Trust.VOID,
        "the run is partial",
    ),
    Code.NO_ROOM: Row(
        "The budget allows no change at all, so a failed attack says nothing about the model.",
        "Check that the region is not empty, and that eps is at least 1/255 for 8-bit images.",
        Trust.VOID,
        "some images were not really attacked",
    ),
    Code.NOT_SEARCHED: Row(
        "No attack got as far as trying a change, so its failure says nothing about the model.",
        "Raise passes.",
        Trust.VOID,
        "some images were not really attacked",
        rerun_helps=True,
    ),
    Code.JUDGE_DISAGREES: Row(
        "Examples that clearly fooled the model in the search did not fool your own model afterwards.",
        "Search on the model itself (tuning 'off'), and check that it keeps no state between calls.",
        Trust.VOID,
        "the search saw another model than yours",
        rerun_helps=True,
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
    # Doubtful: a better search might fool images that count as unbroken.
    Code.EARLIER_SEARCH: Row(
        "The run was made by a release before 0.7.0, whose search missed changes that slip past a filter.",
        "Run it again, in a new folder.",
        Trust.DOUBTFUL,
        "they come from an earlier, weaker search",
        rerun_helps=True,
    ),
    Code.TRANSFERRED: Row(
        "The examples were made for another model, and only just fool that one. This model was not searched.",
        "To measure it, evaluate it itself.",
        Trust.DOUBTFUL,
        "examples that fail to transfer say little about this model",
    ),
    Code.NO_FULL_SEARCH: Row(
        "No example was found, but the only attacks were ones that can miss examples without warning, such "
        "as a baseline, a generator or one method alone.",
        _ADD_AUTO,
        Trust.DOUBTFUL,
        "no search of full strength ran",
        rerun_helps=True,
    ),
    Code.SHORT_SEARCH: Row(
        "No example was found, but the search was too short for that to mean much.",
        "Raise passes.",
        Trust.DOUBTFUL,
        "the search was too short",
        rerun_helps=True,
    ),
    Code.SHORT_WITHOUT_GRADIENTS: Row(
        "No example was found, but the search had few gradients or none, and too few passes to do without.",
        "Make the model differentiable, or raise passes.",
        Trust.DOUBTFUL,
        "the search had no gradients to follow",
        rerun_helps=True,
    ),
    Code.MISLED: Row(
        "No example was found, but the gradients seem to be masked: the search without them got further, and "
        "was more than half way to another class when the passes ran out.",
        "Raise passes.",
        Trust.DOUBTFUL,
        "the gradients mislead, and the search without them was too short",
        rerun_helps=True,
        # On ordinary models, up to 6% of the images fall only to the gradient-free stage.
        threshold=Threshold(share=0.1, lower_end=0.07),
    ),
    Code.STILL_RISING: Row(
        "A longer search would probably fool more images: the attack was still finding new examples, or was "
        "about to, when the passes ran out.",
        "Raise passes.",
        Trust.DOUBTFUL,
        "the search was still finding new examples when it ended",
        rerun_helps=True,
        # On ordinary models, up to 5% of the images fall late.
        threshold=Threshold(share=0.08, lower_end=0.07),
    ),
    Code.STOPPED_EARLY: Row(
        "About so many would probably have fallen to a full search. It stopped early on images that seemed "
        "hopeless, but an audit of some of those did not bear that out.",
        "Give a number of passes, so that no image stops early.",
        Trust.DOUBTFUL,
        "the search may have stopped too early",
        rerun_helps=True,
        threshold=Threshold(share=0.05, lower_end=0.04),
    ),
    Code.RANDOM_OUTPUTS: Row(
        "The model's outputs are random, and the noise hinders the search. An example counted only if it "
        f"fooled the model in {VOTES_TO_FOOL} of {VOTES} repeats.",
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
        "The scores cannot guide a search: they jump from one class to another, as after a hard vote.",
        "Return the scores from before the vote or the threshold.",
        Trust.DOUBTFUL,
        "the scores do not show how near another class is",
    ),
    # These explain a weak search or an odd figure, and leave the verdict to the rows above.
    Code.MISSING_GRADIENTS: Row(
        f"Gradients are missing: the model cannot be differentiated. {_NO_GRADIENTS}",
        "Remove no_grad, detach or NumPy steps from the model.",
    ),
    Code.NOT_CONVERTED: Row(
        "Gradients are missing: the ONNX model could not be converted to a PyTorch model that has them and "
        f"agrees with onnxruntime. {_NO_GRADIENTS}",
        "Also evaluate the float model that it was exported from.",
    ),
    Code.SCRIPT_AS_IT_IS: Row(
        "The search is a little weaker than usual, since the TorchScript model could not be converted to "
        "plain PyTorch, as when it branches on the image.",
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
        "The gradients mislead, as on many hardened models: the search without them did most of the work.",
        "Trust no figure from a gradient attack alone.",
        threshold=Threshold(share=0.1, lower_end=0.08),
    ),
    Code.DENSE_METHOD_CUT: Row(
        "The attack is a dense one, whose change was cut down to fit k. That makes a weak sparse attack.",
        "Leave k free for this method, or use 'auto'.",
    ),
    Code.GENERATOR_MISMATCH: Row(
        "The generator was not trained for this use, which makes it weaker.",
        "Train a generator for these settings.",
    ),
    Code.GENERATOR_ONLY: Row(
        "The only attack was a generator, which tries one example for each image.", _ADD_AUTO
    ),
    Code.ONE_UNIT_ONLY: Row(
        "The exhaustive attack changes only one pixel or value, although k allows more.",
        "Use it at k = 1, and 'auto' beyond.",
    ),
    Code.NOT_EXHAUSTED: Row(
        "The passes ran out before the exhaustive attack had tried every change.",
        "Raise passes to 2 for each value of an image, or to 8 for each RGB pixel if k counts pixels.",
    ),
    Code.NOT_AS_PUBLISHED: Row(
        "sparse-autoattack did not get its 50,000 passes, so its figure compares with no published one.",
        "Leave out passes.",
    ),
    Code.FOOLED_IMAGES_ONLY: Row(
        "The run's data is not at hand. So the figures cover only the images that the first model was fooled "
        "on, and the success rate is higher than it would be on all.",
        "Give the data.",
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
        "A class may have the wrong label: nearly all its clean images are taken for one other class.",
        "See the report's table of classes. If the order is wrong, list the model's with --classes.",
    ),
    Code.TAKES_BGR: Row(
        "The colours may be swapped: the model takes BGR, and tensors and arrays reach it as they are.",
        "Put blue first, or read the images with fp.load_data.",
    ),
    Code.UNLABELLED: Row(
        "The images are unlabelled, so they were judged against the model's own predictions. The figures "
        "say how stable those are, and nothing about accuracy.",
        "Give labels to measure accuracy.",
    ),
    # Mended, and only noted.
    Code.TRAINING_MODE: Row("The model was in training mode. It was searched and judged in evaluation mode."),
    Code.PROBABILITIES: Row("The model returns probabilities. The search used the logits behind them."),
    Code.BATCH_DEPENDENT: Row(
        "The model's scores depend on the other images in the batch. Each image was run alone."
    ),
    Code.ADAPTS: Row("The model changes its own state as it runs. That was put back after each call."),
    Code.QUANTISED: Row(
        "The model is quantised. The search ran on a surrogate without the rounding, and each example was "
        "checked on the model itself."
    ),
    Code.STRAIGHT_THROUGH: Row(
        "A step before the model's first layer has no gradient. The search passed the gradient straight "
        "through that step (BPDA)."
    ),
}
