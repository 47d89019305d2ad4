"""The `--out` of the commands that draw."""

from pathlib import Path

from cite.drawing import Mark, draw_boxes, save_picture
from cite.errors import CiteError
from cite.images import read_photo

LARGEST_PICTURE = 2048


def check_out(out: Path | None, image: Path) -> None:
    if out and (
        out.resolve().is_relative_to(image.resolve())
        or (out.exists() and image.exists() and out.samefile(image))
    ):
        raise CiteError(f"--out {out} would write over or among the photos. Choose another place.")


def draw_on(path: Path, marks: list[Mark], out: Path) -> None:
    photo = read_photo(path)
    save_picture(draw_boxes(photo, marks, min(max(photo.size), LARGEST_PICTURE)), out)
