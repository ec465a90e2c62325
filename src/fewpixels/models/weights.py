"""Fitting a checkpoint's tensors to a network. A layer left at its random start would give a wrong figure."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.files import hash_of
from fewpixels.core.images import LEVELS
from fewpixels.models.checkpoints import Checkpoint, is_averaged
from fewpixels.models.model_file import has_card, read_card

State = Mapping[str, Tensor]

# Added by DataParallel, torch.compile and Lightning.
_WRAPPERS = re.compile(r"^(?:(?:module|model|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
# What profilers and weight averaging count, in any layer.
_COUNTERS = {"total_ops", "total_params", "n_averaged", "num_updates", "initted", "step", "decay"}
_LOSS = re.compile(r"(?:^|[._])(?:criterion|loss|losses|lossfn|class_weights?|pos_weight)(?:[._]|$)")
_NORMALISER = re.compile(r"((?:.*\.)?(?:\w+_)?)(mean|mu)")
_DEVIATIONS = {"mean": "std", "mu": "sigma"}


@dataclass(frozen=True)
class Matched:
    state: State
    """The checkpoint's tensors under the network's keys, and any stray ones under theirs."""
    standardisation: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """The `mean` and `std` that were stored beside the network."""


def load_weights(network: nn.Module, state: State, source: Checkpoint) -> dict[str, tuple[float, ...]]:
    """Every key must match. Returns the standardisation that was stored beside them, if any."""
    if has_card(source.path):
        network.train(read_card(source.path).mode == "train")
    expected = network.state_dict()
    found = matched(expected, state, source)
    # Old checkpoints lack this counter, which evaluation never reads.
    state = {key: value for key, value in expected.items() if _is_optional(key)} | dict(found.state)
    problems = {
        "lacks": [key for key in expected if key not in state],
        "has the extra": [key for key in state if key not in expected],
        "has another shape for": [
            key for key in expected if key in state and np.shape(state[key]) != np.shape(expected[key])
        ],
    }
    listed = [f"{problem} {_first_of(keys)}" for problem, keys in problems.items() if keys]
    if listed:
        raise InputError(f"{source} does not fit the model: it {'; it '.join(listed)}.")
    with as_input_error(f"{source} does not fit the model"):
        network.load_state_dict(state)
    return found.standardisation


def _first_of(keys: list[str]) -> str:
    return repr(keys[0]) if len(keys) == 1 else f"{keys[0]!r} and {len(keys) - 1} more"


def matched(expected: State, state: State, source: Checkpoint) -> Matched:
    """Pairs a checkpoint's tensors with the network's by name, leaving out what is no part of a network."""
    if list(state) == [str(place) for place in range(len(state))] and not expected.keys() & state.keys():
        if len(state) != len(expected):
            raise InputError(
                f"{source} is a list of {len(state)} tensors, and the model has {len(expected)}, its buffers "
                "included. Save model.state_dict()."
            )
        return Matched(dict(zip(expected, state.values(), strict=True)))
    state = _unpruned({key.replace("_orig_mod.", ""): value for key, value in state.items()}, expected)
    for depth, names in enumerate(_spellings(expected)):
        prefixes = _prefixes_holding([name for name in names if not _is_optional(name)], state)
        if depth > 0:
            # With a wrapper's name left out on both sides, a layer would load into one of another name.
            prefixes = [prefix for prefix in prefixes if not _WRAPPERS.sub("", prefix)]
        if prefixes:
            return _under(prefixes, names, state, source)
    # For the error, which should not list every key merely because of a wrapper.
    names = {_WRAPPERS.sub("", key): key for key in expected}
    bare = {_WRAPPERS.sub("", key): tensor for key, tensor in state.items()}
    return Matched({names.get(key, key): bare[key] for key in bare} if len(bare) == len(state) else state)


def _prefixes_holding(names: list[str], state: State) -> list[str]:
    """The prefixes, such as "" or "module.", under which the checkpoint has all these names."""
    if not names:
        return []
    prefixes = (key.removesuffix(names[0]) for key in state if key.endswith(names[0]))
    return [
        prefix
        for prefix in prefixes
        if prefix[-1:] in ("", ".") and all(prefix + name in state for name in names)
    ]


def _spellings(expected: State) -> Iterator[dict[str, str]]:
    """The network's keys by their names in a checkpoint, which may be of the network inside a wrapper."""
    names = {key.replace("_orig_mod.", ""): key for key in expected}
    yield names
    # The last two parts name a layer and its tensor.
    while len({name.partition(".")[0] for name in names}) == 1 and any(name.count(".") > 1 for name in names):
        names = {name.partition(".")[2]: key for name, key in names.items()}
        yield names


def _under(prefixes: list[str], names: dict[str, str], state: State, source: Checkpoint) -> Matched:
    """Each of the prefixes holds a whole copy of the network."""
    copies = {
        prefix: {name: state[prefix + name] for name in names if prefix + name in state}
        for prefix in prefixes
    }
    if len(copies) == 1 or _all_equal(copies.values()):
        chosen = copies[prefixes[0]]
    elif "" in copies and not any(map(is_averaged, prefixes)):
        # The others are more likely layers that the network lacks.
        chosen, copies = copies[""], {"": copies[""]}
    else:
        by_name = {prefix.rstrip("."): copy for prefix, copy in copies.items()}
        chosen = by_name[source.choose(by_name)]
    used = {prefix + name for prefix, copy in copies.items() for name in copy}
    rest = {key: value for key, value in state.items() if key not in used and not _is_bookkeeping(key, value)}
    standardisation = _pop_standardisation(rest)
    # A stray key that equals one of the network's must still be reported, and not be overwritten.
    stray = {f"{key} (a second one)" if key in names.values() else key: rest[key] for key in rest}
    return Matched(stray | {names[name]: tensor for name, tensor in chosen.items()}, standardisation)


def _all_equal(copies: Iterable[State]) -> bool:
    return len({hash_of(filter(torch.is_tensor, copy.values())) for copy in copies}) == 1


def _is_optional(key: str) -> bool:
    return key.endswith("num_batches_tracked")


def _is_bookkeeping(key: str, value: Tensor) -> bool:
    """A loss with a matrix of weights, such as ArcFace, is the classifier's last layer."""
    if key.rpartition(".")[2] in _COUNTERS:
        return bool(np.prod(np.shape(value)) == 1)
    return bool(_LOSS.search(key.lower())) and len(np.shape(value)) <= 1


def _unpruned(state: State, expected: State) -> State:
    """torch.nn.utils.prune stores a weight as X_orig and X_mask."""
    if any(key.endswith("_mask") and f"{key.removesuffix('_mask')}_orig" in expected for key in expected):
        return state
    state = dict(state)
    for name in [key.removesuffix("_orig") for key in state if key.endswith("_orig")]:
        if f"{name}_mask" in state:
            state[name] = state.pop(f"{name}_orig") * state.pop(f"{name}_mask")
    return state


def _pop_standardisation(rest: dict[str, Tensor]) -> dict[str, tuple[float, ...]]:
    """Takes the mean and deviation of the channels out of these tensors, if all such pairs agree."""
    pairs = set()
    keys: set[str] = set()
    for key in rest:
        if (match := _NORMALISER.fullmatch(key)) and "running" not in key:
            std_key = match[1] + _DEVIATIONS[match[2]]
            if std_key in rest and max(rest[key].numel(), rest[std_key].numel()) <= 4:
                pairs.add((tuple(rest[key].flatten().tolist()), tuple(rest[std_key].flatten().tolist())))
                keys |= {key, std_key}
    if len(pairs) != 1:
        return {}
    for key in keys:
        del rest[key]
    ((mean, std),) = pairs
    white = LEVELS if max(mean) > 1 else 1
    return {"mean": tuple(value / white for value in mean), "std": tuple(value / white for value in std)}
