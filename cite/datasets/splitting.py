"""Seeded splits, for data whose files give none."""

from collections import deque
from collections.abc import Iterable, Mapping

from cite.errors import CiteError
from cite.storage import digest

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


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
