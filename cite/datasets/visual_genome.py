"""Visual Genome's region descriptions, versions 1.0 to 1.4."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from cite.boxes import from_xywh
from cite.datasets.base import DATASETS, SPLITS, Dataset, Phrase, Published, Sample
from cite.datasets.files import expecting, read_json, stream_json_list
from cite.errors import CiteError

REGIONS, SIZES, SPLIT_FILE = "region_descriptions.json", "image_data.json", "densecap_splits.json"
LAYOUT = f"{REGIONS}, {SIZES} and {SPLIT_FILE}"


@DATASETS.register("visual_genome")
class VisualGenome(Dataset):
    split_file: Path | None = None  # by default densecap_splits.json, in the root or beside it

    photo_folders: ClassVar[tuple[str, ...]] = (
        "VG_100K",
        "VG_100K_2",
        "images",
        "images/VG_100K",
        "images2/VG_100K_2",
    )
    known_unreadable: ClassVar[frozenset[str]] = frozenset({"1592", "1722", "4616", "4617"})
    published: ClassVar[Published] = {"images": {"train": 77_398, "val": 5_000, "test": 5_000}}

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return (root / REGIONS).is_file()

    def sources(self) -> list[Path]:
        self.require(REGIONS, layout=LAYOUT)
        # One split file serves every version, so it may lie beside the versions' folders.
        places = [self.root / SPLIT_FILE, self.root.absolute().parent / SPLIT_FILE]
        split_file = self.split_file or next((path for path in places if path.exists()), None)
        if split_file is None:
            raise self.wrong_root(f"has no {SPLIT_FILE}", LAYOUT)
        return [self.root / REGIONS, split_file, *self.root.glob(SIZES)]

    def read(self) -> Iterator[tuple[str, Sample]]:
        regions, split_file, *size_file = self.sources()
        splits = _read_splits(split_file)
        sizes = {}
        for path in size_file:
            with expecting(path):
                sizes = {
                    _photo_id(i): (int(i["width"]), int(i["height"]))
                    for i in stream_json_list(path)
                }
        seen = set()
        for position, entry in enumerate(stream_json_list(regions), start=1):
            with expecting(f"{regions}, entry {position}"):
                photo = _photo_id(entry)
                described = [
                    Phrase(
                        " ".join(r["phrase"].split()),
                        [from_xywh((r["x"], r["y"], r["width"], r["height"]))],
                    )
                    for r in entry["regions"]
                ]
            if photo in seen:
                raise CiteError(f"{regions}, entry {position}: photo {photo} is listed twice.")
            seen.add(photo)
            if photo not in splits:
                self.note("photos outside every split")
                self.note("regions of photos outside every split", len(described))
                continue
            phrases = self.with_text(described)
            yield splits[photo], Sample(photo, f"{photo}.jpg", sizes.get(photo), phrases)
        self.note("photos of the split file that have no annotations", len(splits.keys() - seen))


def _photo_id(entry: dict[str, Any]) -> str:
    return str(entry["image_id"] if "image_id" in entry else entry["id"])


def _read_splits(path: Path) -> dict[str, str]:
    splits: dict[str, str] = {}
    with expecting(path):
        lists = read_json(path)
        for split in SPLITS:
            for photo in map(str, lists.get(split, ())):
                if splits.setdefault(photo, split) != split:
                    raise CiteError(
                        f"{path}: photo {photo} is in both {splits[photo]} and {split}."
                    )
    return splits
