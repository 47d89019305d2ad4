"""Generate referring expressions from labels that list every instance."""

from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import NamedTuple

from cite.layouts import LEFT_OF, ORDERINGS, RELATIONS, RIGHT_OF, Placed, noticed
from cite.wordings import is_plural, plurals_of

TRIES = 3  # for each expression that is wanted; an unclear one is never made
SMALLEST_AREA = 0.0004
ORDINALS = ["second", "2nd"], ["third", "3rd"], ["fourth"], ["fifth"]
COUNTED = ("left", "right", "top", "bottom", "front")
OPENINGS = ["", "in this photo, ", "in the picture ", "please ", "can you ", "could you please "]
OPENINGS += ["i want you to ", "help me ", "i need to ", "look at the scene and "]
OPENINGS += ["here is a snapshot from my holiday and i would love you to ", "if possible try to "]
OPENINGS += ["in the image that my friend sent yesterday, "]
CLOSINGS = ["", "", " please", " for me", " in this image", "."]


class Expression(NamedTuple):
    text: str  # until it is finished, `{}` stands for the name and `{many}` for its plural
    boxes: Sequence[Placed]

    def finished(self, name: str, chance: Random) -> Expression:
        many = name if is_plural(name) else plurals_of(name)[0]
        text = self.text.replace("{many}", many).replace("{}", name)
        return self._replace(text=as_asked(" ".join(text.split()), chance))


type Objects = Mapping[str, Sequence[Placed]]  # by name
type Describer = Callable[[Sequence[Placed], Random], Expression | None]


def generate(objects: Objects, count: int, chance: Random) -> list[Expression]:
    """Up to `count`, mostly about the kinds that are large and that have several instances."""
    kinds = {name: noticed(boxes) for name, boxes in objects.items() if boxes}
    sizes = {name: max(box.area for box in boxes) for name, boxes in kinds.items()}
    odds = {
        name: (1 if kinds[name][1:] else 0.15) * min(1, 4 * size**0.5)
        for name, size in sizes.items()
        if size > SMALLEST_AREA
    }
    found: dict[tuple[str, str], Expression] = {}
    for _ in range(round(TRIES * count * min(1, sum(odds.values()) + 0.3)) if odds else 0):
        (name,) = chance.choices(list(odds), list(odds.values()))
        boxes, roll = kinds[name], chance.random()
        if roll < 0.5:
            made = by_position(boxes, chance)
        elif roll < 0.97:
            made = _by_relation(
                boxes, {k: v for k, v in objects.items() if k != name and v}, chance
            )
        else:
            number = {2: "two ", 3: "three "}.get(len(objects[name]), "") * chance.randrange(2)
            made = Expression(number + "{many}", objects[name]) if objects[name][1:] else None
        if boxes[1:] and sizes[name] == max(sizes.values()) and chance.random() < 0.1:
            name = "" if roll < 0.25 else "one"  # what the photo is about needs no name
        if made and (name in objects or "{many}" not in made.text) and len(found) < count:
            found[name, made.text] = made.finished(name, chance)
    return list(found.values())


def as_asked(text: str, chance: Random) -> str:
    """Mostly with or without an article, and now and then as a request."""
    roll = chance.random()
    if roll < 0.04:
        verb = chance.choice(["find", "locate", "show me", "select"])
        return f"{chance.choice(OPENINGS)}{verb} the {text}{chance.choice(CLOSINGS)}"
    if roll < 0.05:
        return f"{chance.choice(['where is', 'i am looking for', 'i want'])} the {text}"
    return chance.choice(["the ", "the ", "", "", "", "a "]) + text


def by_position(boxes: Sequence[Placed], chance: Random) -> Expression | None:
    """Of boxes that are `noticed`."""
    if not boxes[1:]:
        side = ORDERINGS["left" if boxes[0].x < 0.5 else "right"]
        wording = chance.choice(side.wordings[:5])
        return Expression(wording, boxes) if abs(boxes[0].x - 0.5) > 0.15 else None
    ways: dict[Describer, float] = {_first: 5, _in_corner: 1.2}
    if boxes[2:]:
        ways |= {_counted: 4, _in_middle: 1.2, _first_two: 0.5}
    return chance.choices(list(ways), list(ways.values()))[0](boxes, chance)


def _first(boxes: Sequence[Placed], chance: Random) -> Expression | None:
    (word,) = chance.choices(list(ORDERINGS), [one.odds for one in ORDERINGS.values()])
    ranked, clear = ORDERINGS[word].sort(boxes)
    if not clear[0]:
        return None
    if len(boxes) == 2 and word in ("left", "right") and (roll := chance.random()) < 0.2:
        if roll < 0.1:
            return Expression(
                f"{{}} {chance.choice(['that is ', ''])}not on the {word}", ranked[1:]
            )
        other = chance.choice(["another {}", "the other {}", "the other one"])
        return Expression(f"{{}} to the {word} of {other}", ranked[:1])
    return Expression(chance.choice(ORDERINGS[word].wordings), ranked[:1])


def _counted(boxes: Sequence[Placed], chance: Random) -> Expression | None:
    word = chance.choice(["left", "right", "left", "right", "largest", *COUNTED])
    ranked, clear = ORDERINGS[word].sort(boxes)
    place = chance.choice([place for place in (1, 1, 1, 2, 2, 3, 4) if place < len(boxes)])
    if not (clear[place - 1] and clear[place]):
        return None
    wordings = ["N {} from the S", "N {} from S", "{} N from the S", "{} N from S", "N from S {}"]
    wording = chance.choice([*wordings, "N {} on the S"]) if word in COUNTED else "N S {}"
    text = wording.replace("N", chance.choice(ORDINALS[place - 1])).replace("S", word)
    return Expression(text, [ranked[place]])


def _first_two(boxes: Sequence[Placed], chance: Random) -> Expression | None:
    side = chance.choice(["left", "right"])
    ranked, clear = ORDERINGS[side].sort(boxes)
    wording = chance.choice(["two {many} on the S", "two Smost {many}", "S two {many}"])
    return Expression(wording.replace("S", side), ranked[:2]) if clear[1] else None


def _in_middle(boxes: Sequence[Placed], chance: Random) -> Expression | None:
    ranked, clear = ORDERINGS["left"].sort(boxes)
    place = len(boxes) // 2
    if len(boxes) not in (3, 5):
        place = min(range(1, len(boxes) - 1), key=lambda place: abs(ranked[place].x - 0.5))
    wording = chance.choice(["middle {}", "{} in the middle", "{} in middle", "center {}"])
    return Expression(wording, [ranked[place]]) if clear[place - 1] and clear[place] else None


def _in_corner(boxes: Sequence[Placed], chance: Random) -> Expression | None:
    side, level = (
        chance.choice(["left", "right"]),
        chance.choice(["top", "bottom", "front", "back"]),
    )

    def distance(box: Placed) -> float:
        return ORDERINGS[side].key(box) + ORDERINGS[level].key(box)

    first, second, *_ = sorted(boxes, key=distance)
    is_there = first.y < 0.5 if level in ("top", "back") else first.bottom > 0.65
    if distance(second) - distance(first) < 0.12 or not is_there:
        return None
    level = chance.choice([level, {"top": "upper", "bottom": "lower"}.get(level, level)])
    wordings = ["C {}", "{} in the C", "{} on C", "{} at C", "{} in the C corner"]
    text = chance.choice(wordings).replace("C", f"{level} {side}")
    return Expression(text, [first]) if (first.x < 0.5) == (side == "left") else None


def _by_relation(boxes: Sequence[Placed], others: Objects, chance: Random) -> Expression | None:
    if not others:
        return None
    name, relation = chance.choice(list(others)), chance.choice(RELATIONS)
    landmarks = others[name]
    boxes = [box for box in boxes if box not in landmarks]  # "the person beside the woman"
    holding = [box for box in boxes if any(relation.holds(box, other) for other in landmarks)]
    failing = [box for box in boxes if all(relation.fails(box, other) for other in landmarks)]
    is_clear = len(holding) + len(failing) == len(boxes)
    if relation in (LEFT_OF, RIGHT_OF) and holding[1:]:  # the next one on that side is meant
        nearest, second, *_ = sorted(abs(box.x - landmarks[0].x) for box in holding)
        if second - nearest > 0.08:
            holding = [box for box in holding if abs(box.x - landmarks[0].x) == nearest]
    if not (holding and is_clear and (relation.any_landmark or not landmarks[1:])):
        return None
    landmark = chance.choice(["the ", "a ", ""]) + name
    if len(failing) == 1 and relation.denials and chance.random() < 0.5:
        return Expression(f"{{}} {chance.choice(relation.denials)} {landmark}", failing)
    if len(holding) == 1 and (failing or chance.random() < 0.4):
        return Expression(f"{{}} {chance.choice(relation.wordings)} {landmark}", holding)
    return None
