"""What a command means for a folder that holds a run: the same run, a larger one, or another."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fewpixels import __version__
from fewpixels.core.errors import InputError
from fewpixels.core.findings import Code
from fewpixels.data.selection import Selection
from fewpixels.runs.store.folder import RunFolder
from fewpixels.runs.store.manifest import Manifest

# More attacks or images can prove these wrong. Any other finding stays, since the kept work rests on it.
DECIDED_ANEW = {Code.GENERATOR_ONLY, Code.NEAR_CHANCE, Code.LABELS_DISPLACED}

SampleHashes = Callable[[int], tuple[str, str | None]]
"""For a smaller limit: the hash of the data, and the identity of the regions."""


def manifest_for(
    folder: RunFolder, requested: Manifest, sample_hashes: SampleHashes, *, any_shard_size: bool
) -> Manifest:
    """The manifest to work to: the requested one in a new folder, or else the stored one or its extension."""
    if not folder.started:
        return requested
    stored = folder.read_manifest()
    if not made_by_this_release(stored):
        # Its figures would pass for today's, and shards of two different searches must not be added up.
        raise InputError(
            f"{folder.path} was begun by fewpixels {stored.versions['fewpixels']}, and this is "
            f"{__version__}, whose search may find more. Nothing was changed, and its report still opens. "
            "Choose another folder, or delete this one."
        )
    # An extension that has saved nothing yet binds nobody, so a slip in its command can be undone.
    in_use = {folder.made_under(stored, number).identity for number in folder.stored_shards(stored)}
    while stored.extends is not None and stored.identity not in in_use:
        stored = stored.extends

    differences = stored.differences(_less_what_it_adds(requested, stored, sample_hashes))
    if not any_shard_size and requested.shard_size != stored.shard_size:
        differences.append("shard size")
    if differences:
        raise InputError(
            f"{folder.path} holds a different run, with other {_with_values(differences, stored)}. Nothing "
            "was changed. Choose another folder for this run. The stored one goes on only with the same "
            "command, model and data, or with more passes, a larger limit, or further budgets or attacks."
        )
    if requested.settings == stored.settings:
        return stored
    extended = replace(
        requested,
        shard_size=stored.shard_size,
        recipe=stored.recipe,
        health=sorted({*requested.health, *(set(stored.health) - DECIDED_ANEW)}),
        device=stored.device,
        versions=stored.versions,
        extends=stored,
    )
    return extended.as_stored()


def made_by_this_release(manifest: Manifest) -> bool:
    """Whether its run can be resumed and extended."""
    return manifest.versions["fewpixels"] == __version__ and manifest.format == Manifest.format


def first_sample(folder: RunFolder, images: Selection) -> Selection:
    """The images that the run began with. The model's fingerprint is taken on some of them."""
    return images.with_limit(folder.read_manifest().history[0].settings.limit) if folder.started else images


def images_in_turn(images: Selection, manifest: Manifest) -> Tensor:
    """Their places in the data, in the order of the shards. Added images come last, so none changes shard."""
    order = torch.zeros(0, dtype=torch.long)
    for step in manifest.history:
        sample = images.with_limit(step.settings.limit).indices
        order = torch.cat([order, sample[~torch.isin(sample, order)]])
    return order


def _less_what_it_adds(requested: Manifest, stored: Manifest, sample_hashes: SampleHashes) -> Manifest:
    """If the request only adds to the stored run, this describes that very run."""
    old, new, data = stored.settings, requested.settings, requested.data
    code = dict(zip(new.attacks, (requested.attack_code or "").split(), strict=True))
    attacks = {name: new.attacks[name] for name in old.attacks if name in new.attacks}
    fewer_passes = old.passes is not None and new.passes is not None and new.passes < old.passes
    settings = replace(
        new,
        budgets=[budget for budget in new.budgets if budget in old.budgets],
        attacks=attacks,
        passes=new.passes if fewer_passes else old.passes,
    )
    if old.limit is not None and old.limit < data.images:
        data_hash, region = sample_hashes(old.limit)
        settings, data = replace(settings, limit=old.limit, region=region), replace(data, sha256=data_hash)
    return replace(
        requested, settings=settings, data=data, attack_code=" ".join(map(code.__getitem__, attacks))
    )


def _with_values(differences: list[str], stored: Manifest) -> str:
    """A setting that may grow comes with its stored value, which is the least to ask for."""
    settings = stored.settings
    values = {
        "passes": str(settings.passes),
        "limit": str(settings.limit or "none"),
        "budgets": "; ".join(map(str, settings.budgets)),
        "attacks": ", ".join(settings.attacks),
    }
    return ", ".join(f"{name} (it has {values[name]})" if name in values else name for name in differences)
