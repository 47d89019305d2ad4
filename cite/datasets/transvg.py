"""The lists of referring expressions that TransVG and its relatives train on."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from string import ascii_uppercase
from typing import ClassVar

from cite.boxes import from_xywh
from cite.datasets.base import DATASETS, Phrase, Sample
from cite.datasets.files import expecting, to_box
from cite.datasets.instances import without_suffix
from cite.datasets.pickles import load_saved_list
from cite.datasets.splitting import SelfSplitting, placed
from cite.errors import CiteError, first_few

LAYOUT = "lists named as unc_train.pth, unc_val.pth and unc_testA.pth"
LIST_NAME = re.compile(r"(?P<set>[^.].*)_(?P<split>train|val|test[A-Z]?)\.pth")
SETS = ("unc", "unc+", "gref", "gref_umd", "referit", "flickr")
SETS_WITH_CORNERS = ("referit", "flickr")


@DATASETS.register("transvg")
class TransVg(SelfSplitting):
    test_splits: list[str] | None = None  # such as [testA]; by default all named test*

    photo_folders: ClassVar[tuple[str, ...]] = (
        *("images", "", "train2014", "flickr30k_images", "flickr30k-images"),
        # Where TransVG's own scripts put them, beside data/<set>/.
        "../../ln_data/other/images/mscoco/images/train2014",
        "../../ln_data/referit/images",
        "../../ln_data/Flickr30k/flickr30k_images",
    )

    @classmethod
    def recognises(cls, root: Path) -> bool:
        """Weights are named so too, so the lists must be of a known set, or come as a pair."""
        names = {(name["set"], name["split"]) for name in _lists_in(root)}
        return any(s in SETS or {(s, "train"), (s, "val")} <= names for s, _ in names)

    @cached_property
    def lists(self) -> list[re.Match[str]]:
        found = _lists_in(self.root)
        if not found:
            raise self.wrong_root("has no TransVG lists", LAYOUT)
        if len(sets := sorted({name["set"] for name in found})) > 1:
            raise CiteError(
                f"{self.root} has the lists of several sets: {first_few(sets)}. "
                "Give each a folder of its own."
            )
        splits = [name["split"] for name in found]
        if unknown := set(self.test_splits or ()) - set(splits):
            raise CiteError(f"{self.root} has no split {min(unknown)}; it has {', '.join(splits)}.")
        wanted = ("train", "val", *(self.test_splits or splits))
        return [name for name in found if name["split"] in wanted]

    def sources(self) -> list[Path]:
        return [self.root / name[0] for name in self.lists]

    def read(self) -> Iterator[tuple[str, Sample]]:
        phrases: dict[tuple[str, str], list[Phrase]] = defaultdict(list)
        for name in self.lists:
            path, split = self.root / name[0], name["split"].rstrip(ascii_uppercase)
            for position, row in enumerate(load_saved_list(path), start=1):
                with expecting(f"{path}, entry {position}"):
                    # Flickr30K's rows have no mask file and no attributes.
                    photo, values, text = row if len(row) == 3 else (row[0], row[2], row[3])
                    box = to_box(values) if name["set"] in SETS_WITH_CORNERS else from_xywh(values)
                    phrases[split, photo.replace("\\", "/")].append(Phrase(text.strip(), [box]))
        return self.with_splits(
            [
                placed(split, Sample(without_suffix(photo), photo, None, self.with_text(found)))
                for (split, photo), found in phrases.items()
            ]
        )


def _lists_in(root: Path) -> list[re.Match[str]]:
    return [name for path in sorted(root.glob("*.pth")) if (name := LIST_NAME.fullmatch(path.name))]
