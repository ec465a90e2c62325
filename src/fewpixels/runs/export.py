"""`fp.export`: a run's examples as image files."""

import re
from pathlib import Path, PureWindowsPath

from fewpixels.attacks import label
from fewpixels.core.errors import InputError
from fewpixels.core.files import csv_table, write_atomically
from fewpixels.core.images import on_grid, to_uint8
from fewpixels.data.formats.image_files import write_image
from fewpixels.runs.run import Example, StoredRun

COLUMNS = (
    "file",
    "source",
    "index",
    "label",
    "predicted",
    "target",
    "changed",
    "unit",
    "attack",
    "label_name",
    "predicted_name",
    "squares",
)


def export(run: StoredRun | str | Path, out: str | Path) -> int:
    """Write each fooled image's sparsest example without loss, and index.csv, which describes them.

    An example is a PNG, or a TIFF if it is off the 8-bit grid or has more than four channels.

    Args:
        run: A run, or its folder.
        out: A new or empty folder, or one in which an export of this run was stopped.

    Returns:
        How many examples were written.
    """
    run = run if isinstance(run, StoredRun) else StoredRun(run)
    out = Path(out).expanduser()
    # This file lets an export that was stopped go on, and overwrite only its own files.
    marker = out / f".unfinished-{run.manifest.identity[:16]}"
    if out.exists() and not marker.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder, and nothing is overwritten. Choose another.")
    # This reads every shard, so a damaged one stops the export before it has written anything.
    for number in run.stored_shards():
        run.folder.read_shard(run.manifest, number)
    out.mkdir(parents=True, exist_ok=True)
    marker.touch()
    rows = [_write_example(run, example, out) for example in run.examples()]
    write_atomically(out / "index.csv", csv_table([COLUMNS, *rows]).encode(errors="backslashreplace"))
    marker.unlink()
    return len(rows)


def _write_example(run: StoredRun, example: Example, out: Path) -> list[object]:
    """Returns its row of index.csv."""
    image = run.as_stored(example.adversarial)
    pixels = to_uint8(image) if on_grid(example.clean[None]) else image
    # A Windows path splits at either kind of slash.
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", PureWindowsPath(example.source).stem)[:60]
    path = write_image(pixels.numpy(), out / f"{example.index:06d}_{stem}".rstrip("_"))
    numbers = example.index, example.label, example.predicted, example.target, example.changed
    class_names = run.class_name(example.label), run.class_name(example.predicted)
    texts = run.unit.name, label(example.attack), *class_names
    squares = " ".join(f"({top},{left})" for top, left in example.squares)
    return [path.name, example.source, *numbers, *texts, squares]
