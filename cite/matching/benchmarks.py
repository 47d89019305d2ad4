"""Read the benchmarks: rows with a right and a wrong photo, or captions that retrieve photos."""

import ast
import csv
import io
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cite.datasets.files import expecting, numbered_lines, read_json, read_photo_list, read_text
from cite.datasets.flickr30k import MENTION, Flickr30k
from cite.errors import CiteError
from cite.matching.parts import Parts, from_triplets

KINDS = ("subject", "verb", "object")
PAPER_PHOTOS = 1000


class Choice(NamedTuple):
    """The wrong photo's triplet is never read, and `kinds` only sort the results."""

    caption: str
    triplet: Parts
    right: Path
    wrong: Path
    kinds: tuple[str, ...]


@dataclass
class Choices:
    rows: list[Choice] = field(default_factory=list)
    urls: dict[Path, str] = field(default_factory=dict)  # for photos that have to be fetched


class Retrieval(NamedTuple):
    photos: list[Path]
    captions: list[tuple[str, int]]  # each with its photo's place

    def as_in_the_paper(self, seed: int) -> Retrieval:
        """Up to 1,000 of the photos, with one caption each."""
        chance, by_photo = random.Random(seed), defaultdict(list)
        for caption, place in self.captions:
            by_photo[place].append(caption)
        places = sorted(chance.sample(sorted(by_photo), min(PAPER_PHOTOS, len(by_photo))))
        captions = [(chance.choice(by_photo[place]), new) for new, place in enumerate(places)]
        return Retrieval([self.photos[place] for place in places], captions)


def read_comvg(root: Path, images: Path | None) -> Choices:
    folder = images or root / "comvg_images"
    choices = Choices()
    for where, row in _rows(root / "ComVG.csv"):
        with expecting(where):
            kind = row["neg_value"].lower()
            kind = "verb" if kind in ("predicate", "relation") else kind
            if kind not in KINDS:
                raise ValueError(f"neg_value is {kind!r}")
            choices.rows.append(_choice(row, folder, (kind,)))
    return choices


def read_svo(root: Path, images: Path | None) -> Choices:
    folder = images or root / "images"
    choices = Choices()
    for where, row in _rows(root / "svo_probes.csv"):
        with expecting(where):
            flags = (row[f"{name}_neg"].lower() for name in ("subj", "verb", "obj"))
            kinds = tuple(k for k, flag in zip(KINDS, flags, strict=True) if flag in ("true", "1"))
            choices.rows.append(choice := _choice(row, folder, kinds))
            choices.urls |= {choice.right: row["pos_url"], choice.wrong: row["neg_url"]}
    return choices


def _rows(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    text = read_text(path).lstrip()
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    try:
        names = [name.strip().lower() for name in next(reader, [])]
        for cells in reader:
            if any(cell.strip() for cell in cells):
                row = dict(zip(names, map(str.strip, cells), strict=False))
                yield f"{path}, line {reader.line_num}", row
    except csv.Error as error:
        raise CiteError(f"{path}, line {reader.line_num}: {error}.") from error


def _choice(row: dict[str, str], folder: Path, kinds: tuple[str, ...]) -> Choice:
    cell = row["pos_triplet"]
    try:
        triplet = from_triplets(ast.literal_eval(cell) if cell.startswith("[") else [cell])
    except (SyntaxError, CiteError) as error:
        raise ValueError(f"pos_triplet is {cell!r}") from error
    if not row["sentence"]:
        raise ValueError("the sentence is empty")
    # As whole numbers, so that an id can never name a file elsewhere.
    ids = (int(row[f"{side}_image_id"].removesuffix(".0")) for side in ("pos", "neg"))
    right, wrong = (folder / f"{number}.jpg" for number in ids)
    return Choice(row["sentence"], triplet, right, wrong, kinds)


def read_flickr30k(root: Path, images: Path | None, split: str | None) -> Retrieval:
    folders = Flickr30k(root=root, images=images).folders
    folder = next(filter(Path.is_dir, reversed(folders) if images else folders), folders[0])
    ids = read_photo_list(root / f"{split or 'test'}.txt")
    captions = [
        (MENTION.sub(r"\g<words>", line), place)
        for place, photo in enumerate(ids)
        for _, line in numbered_lines(root / "Sentences" / f"{photo}.txt")
    ]
    return Retrieval([folder / f"{photo}.jpg" for photo in ids], captions)


def read_coco(root: Path, images: Path | None, split: str | None) -> Retrieval:
    pattern = f"captions_{split or 'val'}*.json"
    files = sorted([*root.glob(pattern), *root.glob(f"annotations/{pattern}")])
    if len(files) != 1:
        raise CiteError(
            f"{root} must have one annotations/{pattern}, and has {len(files)}. "
            "--split can name the year too, as in val2014."
        )
    name = files[0].stem.removeprefix("captions_")
    folder = images or next(filter(Path.is_dir, [root / "images" / name]), root / name)
    with expecting(files[0]):
        content = read_json(files[0])
        places = {image["id"]: place for place, image in enumerate(content["images"])}
        captions = [(a["caption"].strip(), places[a["image_id"]]) for a in content["annotations"]]
        return Retrieval([folder / image["file_name"] for image in content["images"]], captions)
