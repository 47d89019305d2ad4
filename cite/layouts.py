"""Where objects are, among their kind and beside others, and the words for it. Boxes are in [0, 1].

`{}` stands for the thing's name. It needs only the standard library.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

NOTICED_AREA = 0.15  # of the largest of a kind: "the left person" is not a speck in the crowd


class Placed(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def x(self) -> float:
        return (self.left + self.right) / 2

    @property
    def y(self) -> float:
        return (self.top + self.bottom) / 2

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    def overlaps(self, other: Placed) -> tuple[float, float]:
        """Across and down. A gap is negative."""
        across = min(self.right, other.right) - max(self.left, other.left)
        return across, min(self.bottom, other.bottom) - max(self.top, other.top)

    def shared(self, other: Placed) -> float:
        return math.prod(max(0, length) for length in self.overlaps(other))

    def gap(self, other: Placed) -> float:
        return math.hypot(*(min(0, length) for length in self.overlaps(other)))


def placed(boxes: Sequence[Sequence[float]], size: tuple[int, int]) -> list[Placed]:
    """Without repeated and empty boxes."""
    frame = size * 2
    unit = (Placed(*(v / side for v, side in zip(box, frame, strict=True))) for box in boxes)
    return [box for box in dict.fromkeys(unit) if min(box.width, box.height) > 0]


def noticed(boxes: Sequence[Placed]) -> list[Placed]:
    largest = max(box.area for box in boxes)
    return [box for box in boxes if box.area >= NOTICED_AREA * largest]


class Ordering(NamedTuple):
    key: Callable[[Placed], float]  # the first has the least
    margin: Callable[[Placed, Placed], float]  # by which two keys must differ to be told apart
    odds: float
    wordings: list[str]  # of the first

    def sort(self, boxes: Sequence[Placed]) -> tuple[list[Placed], list[bool]]:
        """And whether each of them is clearly ahead of the next."""
        ranked = sorted(boxes, key=self.key)
        clear = [self.key(b) - self.key(a) > self.margin(a, b) for a, b in pairwise(ranked)]
        return ranked, [*clear, True]


def _across(side: str, sign: int) -> Ordering:
    wordings = """S {}|S {}|{} on the S|{} on S|{} S|Smost {}|{} to the S|{} on the S side|far S {}|
    {} on the far S|{} farthest to the S|{} at S|{} on the S of the picture|S most {}|
    {} on the S side of the photo|first {} from the S|{} that is on the S|{} on the S hand side|
    {} closest to the S edge|last {} on the S"""
    return Ordering(
        lambda box: sign * box.x,
        lambda a, b: 0.25 * min(a.width, b.width) + 0.02,
        5,
        _listed(wordings.replace("S", side)),
    )


def _by(
    key: Callable[[Placed], float], margin: float | None, odds: float, wordings: str
) -> Ordering:
    """Without a margin, it is half the taller box."""
    return Ordering(
        key, lambda a, b: margin or max(a.height, b.height) / 2, odds, _listed(wordings)
    )


def _listed(wordings: str) -> list[str]:
    return [wording.strip() for wording in wordings.split("|")]


TOP = "top {}|{} on top|{} at the top|upper {}|topmost {}|highest {}|{} on the top|{} at top"
BOTTOM = "bottom {}|{} on the bottom|{} at the bottom|lower {}|lowest {}|{} bottom|{} on bottom"
FRONT = """front {}|{} in front|{} in the front|nearest {}|closest {}|{} closest to us|closer {}|
{} closest to the camera|{} in the foreground|{} nearest the camera"""
BACK = """back {}|{} in back|{} in the back|farthest {}|{} in the background|{} farthest from us|
{} furthest away|{} behind|{} farthest from the camera|{} behind the other one"""
ORDERINGS = {
    "left": _across("left", 1),
    "right": _across("right", -1),
    "top": _by(lambda box: box.y, None, 2, TOP),
    "bottom": _by(lambda box: -box.y, None, 2, BOTTOM),
    # Things stand on the ground, so the nearest reaches lowest.
    "front": _by(lambda box: -box.bottom, 0.07, 2, FRONT),
    "back": _by(lambda box: box.bottom, 0.07, 2, BACK),
    "largest": _by(
        lambda box: -math.log(box.area), 0.35, 1, "largest {}|bigger {}|big {}|large {}"
    ),
    "smallest": _by(lambda box: math.log(box.area), 0.35, 1, "smallest {}|small {}|little {}"),
    "tallest": _by(lambda box: -math.log(box.height), 0.2, 0.3, "tallest {}|taller {}"),
    "shortest": _by(lambda box: math.log(box.height), 0.2, 0.3, "shortest {}|shorter {}"),
}

Test = Callable[[Placed, Placed], bool]


class Relation(NamedTuple):
    """Of a thing to a landmark. Where it neither holds nor fails, nothing is said."""

    holds: Test
    fails: Test
    wordings: list[str]
    denials: Sequence[str] = ()
    any_landmark: bool = False  # whether it makes sense where there are several of those

    def reversed(self, wordings: list[str]) -> Relation:
        return Relation(lambda a, b: self.holds(b, a), lambda a, b: self.fails(b, a), wordings)


def _stacked(a: Placed, b: Placed) -> bool:
    return a.overlaps(b)[0] > min(a.width, b.width) / 2


LEFT_OF = Relation(
    lambda a, b: a.x < b.left and a.gap(b) < 0.3,
    lambda a, b: a.x > b.x,
    ["to the left of", "left of", "on the left of", "on the left side of"],
)
RIGHT_OF = Relation(
    lambda a, b: a.x > b.right and a.gap(b) < 0.3,
    lambda a, b: a.x < b.x,
    ["to the right of", "right of", "on the right of", "on the right side of"],
)
ABOVE = Relation(
    lambda a, b: a.y < b.top and _stacked(a, b),
    lambda a, b: a.y > b.y or a.overlaps(b)[0] < 0,
    ["above", "over"],
)
UNDER = Relation(
    lambda a, b: a.y > b.bottom and _stacked(a, b),
    lambda a, b: a.y < b.y or a.overlaps(b)[0] < 0,
    ["under", "below", "beneath"],
)
ON = Relation(
    lambda a, b: (
        a.shared(b) > 0.3 * a.area
        and a.area < 1.5 * b.area
        and a.y < b.y
        and a.overlaps(b)[0] > 0.7 * a.width
    ),
    lambda a, b: a.shared(b) < 0.05 * a.area,
    ["on", "on", "on top of", "sitting on", "that is on"],
    ["that is not on", "not on"],
    any_landmark=True,
)
WITH = Relation(
    lambda a, b: a.shared(b) > 0.6 * b.area and b.area < 0.6 * a.area,
    lambda a, b: a.shared(b) < 0.1 * b.area,
    ["with", "with", "holding", "that has"],
    ["without", "not holding", "that does not have"],
    any_landmark=True,
)
NEAR = Relation(
    lambda a, b: a.gap(b) < 0.03 and a.shared(b) < min(a.area, b.area) / 2,
    lambda a, b: a.gap(b) > 0.1,
    ["next to", "near", "beside", "by", "closest to"],
    ["that is not next to", "farthest from"],
)
BEHIND = Relation(
    lambda a, b: (
        a.shared(b) > 0.1 * min(a.area, b.area)
        and a.bottom < b.bottom - 0.08
        and 0.3 < a.area / b.area < 3
    ),
    lambda a, b: not a.shared(b) or a.bottom > b.bottom,
    ["behind"],
)
IN_FRONT = BEHIND.reversed(["in front of"])
# Those that people say more often come several times.
RELATIONS = [LEFT_OF, RIGHT_OF, ABOVE, UNDER, BEHIND, IN_FRONT]
RELATIONS += [LEFT_OF, RIGHT_OF, ON, ON, NEAR, NEAR, WITH, WITH, WITH]
