"""`fp.export`: a run's examples as image files."""

import csv
import io
import re
from pathlib import Path, PureWindowsPath

from fewpixels.attacks import label
from fewpixels.core.errors import InputError
from fewpixels.core.files import as_cell, write_atomically
from fewpixels.core.images import on_grid, to_uint8
from fewpixels.data.formats.image_files import write_image
from fewpixels.runs.run import StoredRun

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
)


def export(run: StoredRun | str | Path, out: str | Path) -> int:
    """Write each fooled image's sparsest example without loss, and index.csv. Returns how many."""
    run, out = run if isinstance(run, StoredRun) else StoredRun(run), Path(out).expanduser()
    # It lets an export that was stopped go on, and only overwrite its own files.
    mark = out / f".unfinished-{run.manifest.identity[:16]}"
    if out.exists() and not mark.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder, and nothing is overwritten. Choose another.")
    # This reads every shard, so a damaged one stops the export before it has written anything.
    _ = run.figures
    out.mkdir(parents=True, exist_ok=True)
    mark.touch()
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(COLUMNS)
    count = 0
    for example in run.examples():
        image = run.as_stored(example.adversarial)
        pixels = to_uint8(image) if on_grid(example.clean[None]) else image
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", PureWindowsPath(example.source).stem)[:60]
        path = write_image(pixels.numpy(), out / f"{example.index:06d}_{stem}".rstrip("_"))
        numbers = example.index, example.label, example.predicted, example.target, example.changed
        texts = (
            run.unit.name,
            label(example.attack),
            run.class_name(example.label),
            run.class_name(example.predicted),
        )
        table.writerow([path.name, as_cell(example.source), *numbers, *map(as_cell, texts)])
        count += 1
    write_atomically(out / "index.csv", text.getvalue().encode(errors="backslashreplace"))
    mark.unlink()
    return count
