from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import boxes

from cite.layouts import noticed, placed
from cite.selecting import Selector
from cite.training.expressions import generate

CLASSES = ["white-pawn", "black-pawn", "king", "big wheel"]
PAWNS = placed([(x, 40, x + 8 + x // 25, 50) for x in (5, 30, 55, 80)], (100, 100))
KING = placed([(42, 38, 53, 52)], (100, 100))


@pytest.mark.parametrize(
    ("phrase", "grounded", "detected"),
    [
        ("the leftmost pawn", [0], [0]),
        ("in this photo, please find the pawn on the right hand side", [3], [3]),
        ("second pawn from the right", [2], [2]),
        ("the pawn closest to the left edge", [0], [0]),
        ("the pawn furthest away", [0], [0]),
        ("the fifth pawn", [], []),
        ("the big pawn", [3], [3]),
        ("two pawns on the right", [3, 2], [3, 2]),
        ("the pawns on the left", [0, 1], [0, 1]),
        ("pawn to the left of the king", [1], [1, 0]),
        ("the smallest pawn to the right of the king", [2], [2]),
        ("the pawn farthest from the king", [0], [0]),
        ("the pawns that are not next to the king", [0, 3], [0, 3]),
        ("a pawn under the king", [], []),
    ],
)
def test_a_phrase_singles_out_objects(phrase, grounded, detected):
    selection = Selector(CLASSES).parse(phrase)
    assert selection.subjects == [0, 1]
    found = [selection.choose(PAWNS, KING, detecting) for detecting in (False, True)]
    assert found == [grounded, detected]


@pytest.mark.parametrize(
    "phrase",
    [
        "the broken pawn on the left",
        "pawn to the left of the cup",
        "the cup next to the king",
        "pawn that is not on the left",
        "the pawn next to the king on the left",
        "the king is watching",
        "the pawn farthest from the left",
        "left wheel",
        "second from the left",
    ],
)
def test_a_phrase_with_anything_else_in_it_is_left_to_others(phrase):
    assert Selector(CLASSES).parse(phrase) is None


def test_a_class_name_has_no_size_and_no_number():
    assert Selector(CLASSES).parse("a big wheel").takes_all
    assert Selector(["scissors"]).parse("the left scissors").choose(PAWNS, [], False) == [0]


@given(st.lists(boxes(), min_size=1, max_size=5), boxes(), st.integers(0, 1000))
def test_it_agrees_with_the_generator(cats, sofa, seed):
    objects = {"cat": noticed(placed(cats, (24, 24))), "sofa": placed([sofa], (24, 24))}
    selector, by_class = Selector([*objects]), [*objects.values()]
    for text, wanted in generate(objects, 8, Random(seed)):
        selection = selector.parse(text)
        if selection and not selection.takes_all and "middle" not in selection.orderings:
            own = by_class[selection.subjects[0]]
            landmarks = [box for place in selection.landmarks for box in by_class[place]]
            found = [own[row] for row in selection.choose(own, landmarks, detecting=False)]
            assert sorted(found) == sorted(wanted), text
