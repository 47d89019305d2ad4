import numpy as np
import pytest
from PIL import Image

from cite.drawing import TARGET, Mark, draw_boxes, draw_sheet, tiles_of
from cite.grounding.results import Hit, Hits

PALE = Image.new("RGB", (300, 200), "white")
BOX = (20, 60, 280, 180)


def drawn(phrase, score=0.5, present=True):
    return np.asarray(Hits([Hit(phrase, BOX, score, 0.5, present)], PALE).draw())


@pytest.mark.parametrize("letters", ["éüñ", "жщя", "猫狗鸟", "ねこカ", "고양이"])
def test_each_letter_has_its_own_glyph(letters):
    assert len({drawn(letter).tobytes() for letter in letters}) == len(letters)


def test_a_long_label_keeps_its_score_and_its_mark():
    long = "a very long phrase " * 9
    labels = [drawn(long, *rest)[:55].tobytes() for rest in ((0.1,), (0.9,), (0.9, False))]
    assert len(set(labels)) == 3


def test_an_absent_phrase_has_a_dashed_box():
    solid, dashed = (drawn("cat", present=present)[178, 30:270] for present in (True, False))
    assert not (solid == 255).all(1).any() and 0.2 < (dashed == 255).all(1).mean() < 0.6


def test_a_white_box_shows_on_a_white_photo():
    assert np.asarray(draw_boxes(PALE, [Mark(BOX, "", TARGET)])).min() < 64


def test_a_sheet_comes_apart_into_its_photos():
    assert len(tiles_of(draw_sheet([(PALE, [])] * 6))) == 6
