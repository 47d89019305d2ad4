"""Seeded splits, for data whose files give none."""

from collections.abc import Iterable, Mapping

from cite.errors import CiteError
from cite.storage import digest

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def hold_out(groups: Iterable[str], shares: Mapping[str, float], seed: int) -> dict[str, str]:
    """Give each named split its share of the groups (at least one), and train the rest.

    Groups are ordered by a hash, so the order of the rows does not matter, and adding a few
    photos moves only a few between splits.
    """
    order = sorted(set(groups), key=lambda group: digest(seed, group))
    counts = {split: max(1, round(share * len(order))) for split, share in shares.items() if share}
    if counts and sum(counts.values()) >= len(order):
        raise CiteError(
            f"{len(order)} photos or groups are too few to split "
            f"into train, {' and '.join(counts)}."
        )
    names = [split for split, count in counts.items() for _ in range(count)]
    return dict(zip(order, names + ["train"] * (len(order) - len(names)), strict=True))
