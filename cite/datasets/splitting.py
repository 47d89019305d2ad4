"""The split that a path names, and seeded splits for data whose files give none."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pydantic import Field

from cite.datasets.base import SPLITS, Dataset, Sample
from cite.errors import CiteError, first_few
from cite.storage import digest
from cite.words import split_words

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# What may stand beside the split in a folder's name, as in obj_train_data or train2017.
FILLER_WORDS = {"", "obj", "data", "set", "images", "labels", "annotations"}
SPLITTING = ("seed", "val_fraction", "test_fraction")  # the settings that decide a drawn split
COPY_MARK = ".rf."  # Roboflow's augmented copies of a photo differ only after it


class Placed(NamedTuple):
    split: str  # empty if the files do not say
    sample: Sample
    group: str  # photos of one group stay in one split
    is_background: bool = False


class SelfSplitting(Dataset):
    """A format whose files may leave out the val split, or all splits."""

    val_fraction: float = Field(default=0.1, gt=0, lt=1)
    test_fraction: float = Field(default=0.1, ge=0, lt=1)  # only where the files give no split

    def with_splits(self, photos: Sequence[Placed]) -> Iterator[tuple[str, Sample]]:
        given = {photo.split for photo in photos} - {""}
        shares = {} if "val" in given else {"val": self.val_fraction}
        if not given and self.test_fraction:
            shares = {"test": self.test_fraction} | shares
        drawn = _draw([p for p in photos if p.split in ("", "train")], shares, self.seed)
        for split, sample, group, _ in photos:
            if split in ("", "train"):
                split = drawn.get(group, "train")
                self.note("train photos set aside as val", bool(given) and split == "val")
            yield split, sample


def placed(split: str, sample: Sample) -> Placed:
    return Placed(split, sample, original_of(sample.id), not sample.phrases)


def original_of(name: str) -> str:
    """One name for all augmented copies of a photo."""
    original, mark, _ = PurePosixPath(name).name.partition(COPY_MARK)
    return original if mark else name


def splits_named_in(path: str) -> set[str]:
    return {SPLIT_WORDS[word] for word in _words(path) if word in SPLIT_WORDS}


def by_split(root: Path, paths: Iterable[Path]) -> dict[str, list[Path]]:
    """The files whose paths under the root name one split."""
    found = defaultdict(list)
    for path in paths:
        if len(splits := splits_named_in(str(path.relative_to(root)))) == 1:
            found[splits.pop()].append(path)
    return dict(found)


def one_a_split(root: Path, paths: Sequence[Path], kind: str) -> dict[str, Path]:
    """The file of each split or, under "", the only file. `kind` names them in a refusal."""
    found = by_split(root, paths)
    is_whole = "train" in found or sum(map(len, found.values())) == len(paths)
    if is_whole and all(len(files) == 1 for files in found.values()):
        return {split: found[split][0] for split in SPLITS if split in found}
    if len(paths) > 1:
        names = [path.relative_to(root).as_posix() for path in paths]
        raise CiteError(
            f"{root} has several {kind}: {first_few(names)}. Choose with dataset.file=NAME, "
            "or have one for each of train, val and test."
        )
    return {"": paths[0]}


def split_of_folder(folder: str) -> str:
    """The split that a relative folder is named for, if any. `test_tubes` is not."""
    for part in PurePosixPath(folder).parts:
        words = _words(part) - FILLER_WORDS
        if len(words) == 1 and (split := SPLIT_WORDS.get(words.pop())):
            return split
    return ""


def _words(path: str) -> set[str]:
    return {word.rstrip("0123456789") for word in split_words(path)}


def _draw(photos: list[Placed], shares: dict[str, float], seed: int) -> dict[str, str]:
    """Each split gets a photo with objects. With too few of those, test goes first, then val."""
    with_objects = {photo.group for photo in photos if not photo.is_background}
    shares = dict(list(shares.items())[max(0, len(shares) + 1 - len(with_objects)) :])
    if not shares:
        return {}
    return hold_out((p.group for p in photos), shares, seed) | hold_out(with_objects, shares, seed)


def hold_out(groups: Iterable[str], shares: Mapping[str, float], seed: int) -> dict[str, str]:
    """Give each named split about its share of the groups (at least one), and train the rest.

    A group's own hash decides, so a photo that was trained on stays in train as rows are added.
    """
    shares = {split: share for split, share in shares.items() if share}
    draws = {group: int(digest(seed, group), 16) / 2**128 for group in groups}
    if len(draws) <= len(shares):
        raise CiteError(
            f"{len(draws)} photos or groups are too few for train, {' and '.join(shares)}."
        )
    waiting = deque(sorted(draws, key=draws.__getitem__))
    splits, limit = {}, 0.0
    for later, (split, share) in zip(range(len(shares), 0, -1), shares.items(), strict=True):
        limit += share
        splits[waiting.popleft()] = split
        while len(waiting) > later and draws[waiting[0]] < limit:
            splits[waiting.popleft()] = split
    return splits | dict.fromkeys(waiting, "train")
