import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import boxes, plain_iou

from cite.boxes import clip, enclose, from_inclusive, iou, spatial_features
from cite.model.shortlist import build_shortlist
from cite.words import locate_phrases, normalise


@given(boxes(), boxes())
def test_iou_counts_pixels(first, second):
    found = iou(torch.tensor([first]).float(), torch.tensor([second]).float())
    assert found.item() == pytest.approx(plain_iou(first, second), abs=1e-6)


def test_padding_overlaps_nothing():
    assert iou(torch.zeros(1, 4), torch.tensor([[0.0, 0, 0, 0], [0, 0, 5, 5]])).tolist() == [[0, 0]]


def test_inclusive_corners_of_one_pixel():
    assert (
        from_inclusive([1, 1, 1, 1], origin=1)
        == from_inclusive([0, 0, 0, 0], origin=0)
        == (0, 0, 1, 1)
    )


@given(boxes(40))
def test_clipping_keeps_what_is_inside(box):
    x0, y0, x1, y1 = (value - 8 for value in box)
    wanted = [
        min(max(v, 0), top) for v, top in zip((x0, y0, x1, y1), (20, 10, 20, 10), strict=True)
    ]
    assert clip(torch.tensor([x0, y0, x1, y1]).float(), (20, 10)).tolist() == wanted


def test_spatial_features():
    box = torch.tensor([[0.25, 0.0, 0.75, 0.5]])
    assert spatial_features(box, 5).tolist() == [[0.25, 0, 0.75, 0.5, 0.25]]
    assert spatial_features(box, 8).tolist() == [[-0.5, -1, 0.5, 0, 0, -0.5, 1, 1]]
    assert spatial_features(box, 0).shape == (1, 0)


@given(st.lists(boxes(16), min_size=2, max_size=8), st.integers(0, 9))
def test_shortlist_has_running_unions_and_starts_as_the_detector(found, unions):
    logits = -torch.arange(len(found))[None].float()
    shortlist = build_shortlist(
        torch.tensor([found]) / 16, torch.zeros(1, len(found), 3), logits, logits, unions
    )
    enclosing = [enclose(found[: count + 1]) for count in range(1, min(unions + 1, len(found)))]
    assert (shortlist.boxes[0] * 16).tolist() == [
        list(b) for b in [*found, *enclosing, (0, 0, 16, 16)]
    ]
    assert shortlist.logits.argmax() == 0
    assert shortlist.cues.isfinite().all()


@given(st.text("abcXYZé \t\n\u00a0", max_size=30))
def test_case_and_spacing_do_not_change_a_phrase(text):
    assert normalise(f" {text.upper().replace(' ', '  ')}\u200b") == normalise(text)


def test_phrases_are_located_whatever_their_order():
    caption = "a man s hat on a man and a man".split()  # noqa: SIM905
    phrases = [["a", "man"], ["a", "man", "s", "hat"], ["a", "man"], ["dog"]]
    assert locate_phrases(phrases, caption) == [5, 0, 8, None]
