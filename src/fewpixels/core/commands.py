"""Every command that fewpixels suggests. Each is made from the user's own, so that it keeps their options."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from fewpixels.core.findings import Rerun

SWITCHES = ("--trust", "--allow-low-accuracy")
# The options that mean the same to every verb that has them.
MODEL_OPTIONS = ("--weights", "--mean", "--std", "--trust")
DATA_OPTIONS = ("--size", "--fit", "--channels", "--classes", "--scale")
COMMON_OPTIONS = ("--allow-low-accuracy", "--device")
WORK_SHARING_OPTIONS = ("--workers", "--threads", "--shard-size")
CERTIFY_OPTIONS = ("--k", "--unit", "--split", "--depression", "--limit", "--seed", "--ray", "--fail-under")
# A run's summary must be the same whatever its folder is called. This stands for it there.
RUN_FOLDER = "RUN_FOLDER"


@dataclass(frozen=True)
class Command:
    verb: str
    arguments: tuple[str, ...]
    options: tuple[tuple[str, str | None], ...] = ()
    """Each flag with its value, which is None for a switch."""

    @classmethod
    def recorded(cls, verb: str, words: Sequence[str]) -> Self:
        """From what a run stores: MODEL, DATA and the options."""
        rest = iter(words[2:])
        return cls(
            verb,
            tuple(words[:2]),
            tuple((flag, None if flag in SWITCHES else next(rest, "")) for flag in rest),
        )

    @property
    def words(self) -> list[str]:
        """Those after the verb."""
        return [*self.arguments, *(word for option in self.options for word in option if word is not None)]

    def __str__(self) -> str:
        # The shell does not expand a quoted ~, but fewpixels does.
        return shlex.join(["fewpixels", *self.verb.split(), *self.words])

    def value(self, flag: str) -> str | None:
        return dict(self.options).get(flag)

    def without(self, *flags: str) -> Self:
        return replace(self, options=tuple(option for option in self.options if option[0] not in flags))

    def setting(self, **values: object) -> Self:
        """With other values for these options. None takes one away."""
        flags = {f"--{name.replace('_', '-')}": value for name, value in values.items()}
        new = tuple((flag, str(value)) for flag, value in flags.items() if value is not None)
        return replace(self, options=self.without(*flags).options + new)

    def turned(self, verb: str, arguments: Sequence[str], *flags: str) -> Self:
        """Another verb, with those of the options that are named."""
        return type(self)(
            verb, tuple(arguments), tuple(option for option in self.options if option[0] in flags)
        )


class Images(NamedTuple):
    """Where the training or the test images are."""

    path: str
    split: str | None = None


# For the user to fill in, where such images cannot be found beside the others.
UNKNOWN_TRAINING, UNKNOWN_TEST = Images("TRAINING_DATA"), Images("DATA")


def settle(evaluate: Command, rerun: Rerun, folder: str) -> Command:
    """More passes and a further attack extend the run, but other tuning needs a folder of its own."""
    command = evaluate.setting(passes=rerun.passes)
    if ("--attack", "auto") not in command.options:
        command = replace(command, options=(*command.options, ("--attack", "auto")))
    return (
        command.setting(tuning="off", out=f"{folder}-untuned")
        if rerun.untuned
        else command.setting(out=folder)
    )


def how_to_settle(recorded: Sequence[str] | None, rerun: Rerun, folder: str = RUN_FOLDER) -> str:
    """For a run's warnings, which must be the same however its work was shared out."""
    if recorded is None:
        tuning = " and tuning='off'" if rerun.untuned else ""
        return f"To settle them, run the attack 'auto' with passes={rerun.passes}{tuning}."
    evaluate = Command.recorded("evaluate", recorded).without(*WORK_SHARING_OPTIONS)
    return f"To settle them, run: {settle(evaluate, rerun, folder)}"


def repeat(command: Command, folder: str, **more: object) -> Command:
    """In the run's own folder, that resumes it, or extends it by `more`."""
    return command.setting(**more, out=folder)


def harden(evaluate: Command, training: Images, k: int, eps: str, name: str) -> list[Command]:
    """Harden the model of a run, and then make the same run of the result."""
    (model, data), file = evaluate.arguments, f"{name}.safetensors"
    command = evaluate.turned(
        "harden", [model, training.path], *MODEL_OPTIONS, *DATA_OPTIONS, *COMMON_OPTIONS, "--unit"
    )
    command = command.setting(split=training.split, k=k, eps=None if eps == "1" else eps, test=data, out=file)
    return [command, evaluate.setting(weights=file, out=name)]


def train_certified(evaluate: Command, training: Images, k: int, name: str) -> list[Command]:
    """Train a certified model for the images of a run, and then certify it on those."""
    data, file = evaluate.arguments[1], f"{name}.safetensors"
    command = evaluate.turned("train certified", [training.path], *DATA_OPTIONS, "--device", "--unit")
    proof = evaluate.turned(
        "certify", [file, data], *DATA_OPTIONS, *COMMON_OPTIONS, *WORK_SHARING_OPTIONS, *CERTIFY_OPTIONS
    )
    return [command.setting(split=training.split, k=k, out=file), proof.setting(out=name)]


def measure(
    training: Command, verb: str, model: str, test: Images, name: str, *flags: str, **more: object
) -> Command:
    """Measure on test images what a training made. Of its other options, those in `flags` carry over."""
    command = training.turned(verb, [model, test.path], *DATA_OPTIONS, *COMMON_OPTIONS, *flags)
    return command.setting(**more, split=test.split, out=name)


def report(folder: str) -> Command:
    return Command("report", (folder,))


def export(folder: str) -> Command:
    return Command("export", (folder,)).setting(out=f"{folder}-examples")
