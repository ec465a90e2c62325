"""One image or radar chip, as a data set of one."""

from pathlib import Path

from fewpixels.data.dataset import ReadOptions, Stored
from fewpixels.data.formats.image_files import is_picture, stored_files


def recognises(path: Path) -> bool:
    return path.is_file() and is_picture(path)


def read(path: Path, options: ReadOptions) -> Stored:
    return stored_files([path], None, options.channels)
