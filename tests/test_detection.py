"""From boxes to objects and their metrics: NMS, AP, calibration, tiles and wordings."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from reference import boxes, make_queries, plain_iou

from cite.boxes import area
from cite.grounding.average_precision import InstanceTally, judge_instances
from cite.grounding.calibration import fit_best_boxes, fit_detection
from cite.model import BoxCalibration, Detected, Instances, decode_instances
from cite.model.refiner import CONTEXT, DEVIATION, MEAN, cut_crops, mirrored, to_boxes, to_edges
from cite.selecting import Selector, match_class
from cite.tiles import LARGE, OVERLAP, placed, tile_windows
from cite.wordings import Match, Wordings, as_caption


def decoded(found, logits, threshold, has_groups=False):
    instances = Instances(torch.tensor([found]).float(), torch.as_tensor(logits)[None], has_groups)
    return decode_instances(instances, BoxCalibration(), threshold).boxes.tolist()


@given(st.lists(boxes(8), min_size=1, max_size=25), st.floats(0, 1), st.booleans())
def test_decoding_is_plain_nms_and_a_lower_threshold_only_adds(found, threshold, has_groups):
    logits = 2 * torch.randn(len(found))
    kept = []
    for row in logits.argsort(descending=True):
        if all(plain_iou(found[row], other) <= 0.5 for other in kept):
            kept.append(list(found[row]))
    assert decoded(found, logits, 0) == kept
    some, every = (decoded(found, logits, least, has_groups) for least in (threshold, 0))
    best = {tuple(found[row]): logits[row].sigmoid() for row in logits.argsort()}
    assert some == [box for box in every if best[tuple(box)] >= threshold]


def test_a_box_around_a_group_goes_but_one_around_small_parts_stays():
    pair, group = [[0, 0, 10, 10], [12, 0, 22, 10]], [0, 0, 22, 10]
    assert decoded([group, *pair], [1.0, 0.9, 0.8], 0.5, has_groups=True) == pair
    assert decoded([group, *pair], [1.0, -3, -3], 0.5, has_groups=True) == [group]
    bus = [0, 0, 100, 60]
    assert decoded([bus, *pair], [1.0, 0.9, 0.8], 0.5, has_groups=True) == [bus, *pair]
    assert decoded([[5, 5, 5, 5], group], [3.0, -torch.inf], 0) == []


def test_weak_boxes_count_only_beside_a_confident_one_of_their_own_kind():
    found = torch.tensor([[0.0, 0, 9, 9], [10, 0, 19, 9]]).expand(3, -1, -1)
    logits = torch.tensor([[0.5, -0.5], [-0.5, -0.5], [4.0, -0.5]])
    calibration = BoxCalibration(gap=1, first=0.5, threshold=0.15)
    detected = decode_instances(Instances(found, logits), calibration)
    assert detected.query.tolist() == [0, 0, 2]
    torch.testing.assert_close(detected.scores, torch.tensor([0.5, -1.5, 4]).sigmoid())
    assert decode_instances(Instances(found, logits), calibration, 0.3).query.tolist() == [
        0,
        1,
        1,
        2,
    ]


def test_a_detector_is_asked_in_one_form():
    assert {as_caption(text) for text in ("Owl", "an owl", "a photo of the owl")} == {
        "a photo of an owl"
    }
    assert as_caption(long := "the man who stands by the red door") == long


@settings(max_examples=15)
@given(st.integers(0, 10_000))
def test_the_metrics_agree_with_pycocotools(seed):
    chance = np.random.default_rng(seed)

    def some(count):
        corners = chance.uniform(0, 150, (count, 2))
        return np.hstack([corners, corners + chance.uniform(5, 140, (count, 2))]).round(1).tolist()

    photo_of, names = [0, 0, 1, 1, 2, 2], [0, 1] * 3
    objects = [some(chance.integers(query < 2, 5)) for query in range(6)]
    crowds = [some(chance.integers(2)) for _ in objects]
    queries = make_queries([[(0, 0, 1, 1)]] * 3, objects, photo_of, size=(400, 400))
    queries.parts, queries.texts, queries.phrase_of = (
        queries.targets,
        ["a", "b"],
        torch.tensor(names),
    )
    queries.ignored = make_queries([[(0, 0, 1, 1)]] * 3, crowds, photo_of, size=(400, 400)).targets
    rows = [
        (query, (np.array(box) + chance.uniform(-2, 2, 4)).tolist(), score)
        for query in range(6)
        for near in [chance.permutation([*objects[query] * 2, *crowds[query], *some(2)])[:7]]
        for box, score in zip(near, np.sort(chance.random(len(near)))[::-1], strict=True)
    ]
    query, found, scores = (torch.tensor(column) for column in zip(*rows, strict=True))
    detected = Detected(query, found, scores.logit(), scores, scores >= 0.4)
    tally = InstanceTally(list(judge_instances(queries, detected)))

    def entry(query, box, **further):
        sides = [box[2] - box[0], box[3] - box[1]]
        where = {"image_id": photo_of[query], "category_id": names[query]}
        return where | {"bbox": [*box[:2], *sides], "area": sides[0] * sides[1]} | further

    labels = [
        entry(query, box, iscrowd=is_crowd)
        for is_crowd, of_queries in enumerate([objects, crowds])
        for query, own in enumerate(of_queries)
        for box in own
    ]
    truth = COCO()
    truth.dataset = {
        "images": [{"id": photo} for photo in range(3)],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [row | {"id": number} for number, row in enumerate(labels, start=1)],
    }
    truth.createIndex()
    plain = COCOeval(truth, truth.loadRes([entry(q, b, score=s) for q, b, s in rows]), "bbox")
    plain.evaluate()
    plain.accumulate()
    plain.summarize()
    ours = tally.average_precision()
    sizes = [-1 if value is None else value for value in ours["ap_by_size"].values()]
    assert [ours["ap"], ours["ap50"], *sizes] == pytest.approx(plain.stats[[0, 1, 3, 4, 5]])
    assert ours["ap_by_class"]["b"] == pytest.approx(plain.eval["precision"][:, :, 1, 0, 2].mean())

    hits = shown = miscounted = 0
    for judged in filter(None, plain.evalImgs):
        if judged["aRng"] == plain.params.areaRng[0]:
            counted = (np.array(judged["dtScores"]) >= 0.4) & ~judged["dtIgnore"][0].astype(bool)
            hits, shown = hits + (judged["dtMatches"][0, counted] > 0).sum(), shown + counted.sum()
            miscounted += abs(counted.sum() - (judged["gtIgnore"] == 0).sum())
    assert tally.at_threshold() == pytest.approx(
        {"precision": hits / shown, "recall": hits / tally.objects, "count_error": miscounted / 3}
    )


def test_calibration_recovers_the_true_probabilities():
    chance = np.random.default_rng(0)
    logits = chance.normal(-1, 2, 4000)
    hits = chance.random(4000) < 1 / (1 + np.exp(-(2 * logits + 1)))
    fitted = fit_detection(logits, hits, int(hits.sum()))
    assert (fitted.slope, fitted.intercept) == pytest.approx((2, 1), abs=0.2)
    assert 0.3 < fitted.threshold < 0.55


def test_the_best_boxes_probabilities_are_recovered_and_few_give_no_certainty():
    chance = np.random.default_rng(0)
    stated = chance.random(8000)
    fitted = fit_best_boxes(stated, chance.random(8000) < 0.8 * stated**2, np.zeros((8000, 2)))
    assert fitted.pop("support") == (0, 0)
    assert fitted == pytest.approx({"accuracy": 0.8, "power": 2}, rel=0.06)
    few = fit_best_boxes(np.ones(3), np.ones(3, bool), np.zeros((3, 2)))
    assert few["accuracy"] == pytest.approx(0.8, abs=1e-3)


def test_what_an_object_adds_to_a_bare_name_is_recovered():
    chance = np.random.default_rng(0)
    stated, named = chance.random(20000), chance.random(20000) < 0.5
    support = np.column_stack([named, named * chance.normal(-1, 2, 20000)])
    odds = 0.8 * stated / (1 - 0.8 * stated) * np.exp(support @ [1, 0.5])
    fitted = fit_best_boxes(stated, chance.random(20000) < odds / (1 + odds), support)
    assert fitted["support"] == pytest.approx((1, 0.5), rel=0.1)


@pytest.mark.parametrize("wrong", [[], [-14.0, -12.0]])
def test_a_tiny_flawless_val_split_gives_a_sound_threshold(wrong):
    logits = np.array([0.5, 1.0, *wrong])
    fitted = fit_detection(logits, logits > 0, 2)
    weak, like_val = fitted.probabilities(torch.tensor([-4.0, 0.5]))
    assert weak < fitted.threshold < like_val < 0.99


@given(st.integers(1, 20_000), st.integers(1, 20_000), st.integers(0, 40))
def test_tiles_cover_a_large_photo_with_overlap_at_a_bounded_cost(width, height, most):
    windows = tile_windows((width, height), 768, most)
    assert len(windows) <= most and (max(width, height) >= LARGE or not windows)
    assert windows or most < 4 or max(width, height) < LARGE
    for axis, length in enumerate((width, height)) if windows else ():
        spans = sorted({(window[axis], window[axis + 2]) for window in windows})
        assert spans[0][0] == 0 and spans[-1][1] == length
        for (start, end), (following, _) in pairwise(spans):
            assert end - start >= 768 and end - following >= OVERLAP * (end - start) - 1


def test_a_tile_gives_up_boxes_that_it_cuts():
    in_tile = torch.tensor(
        [[10, 10, 50, 50], [0, 0, 40, 40], [960, 5, 1000, 45], [20, 20, 900, 90]]
    )
    found = placed(in_tile.float(), (0, 800, 1000, 1800), (3000, 1800))
    assert found[0].tolist() == [10, 810, 50, 850] and area(found[1:]).tolist() == [0, 0, 0]
    at_the_photos_edge = placed(
        torch.tensor([[0.0, 960, 40, 1000]]), (0, 800, 1000, 1800), (3000, 1800)
    )
    assert at_the_photos_edge.tolist() == [[0, 1760, 40, 1800]]


@given(boxes(20), boxes(20))
def test_edges_are_relative_to_their_crop_also_in_a_mirror(box, cropped):
    box, cropped = (torch.tensor([values]) / 20 for values in (box, cropped))
    edges = to_edges(box, cropped)
    torch.testing.assert_close(to_boxes(edges, cropped), box)
    flipped = (torch.tensor([1, 0, 1, 0]) + mirrored(values) for values in (box, cropped))
    torch.testing.assert_close(mirrored(edges), to_edges(*flipped), atol=1e-4, rtol=1e-4)


def test_a_crop_has_its_box_in_the_middle():
    pixels = torch.zeros(3, 300, 500, dtype=torch.uint8)
    pixels[0, 90:150, 100:400] = 255
    (crop,) = cut_crops(pixels, torch.tensor([[0.2, 0.3, 0.8, 0.5]])) * DEVIATION + MEAN
    rows, columns = (crop[0] > 128).nonzero().T
    margin = len(crop[0]) * (1 - 1 / CONTEXT) / 2
    for places in (rows, columns):
        assert (places.min(), len(crop[0]) - 1 - places.max()) == pytest.approx(
            (margin,) * 2, abs=1
        )


NAMES = ["shark", "white-pawn", "RBC", "Platelets", "knife", "0", "A", "C++", "bottle of water"]
NAMES += ["person", "cap", "jellyfish"]


@pytest.mark.parametrize(
    ("phrase", "name", "plural"),
    [
        ("sharks", "shark", True),
        ("a photo of the shark", "shark", False),
        ("a White pawn", "white-pawn", False),
        ("all the white_pawns", "white-pawn", True),
        ("red blood cells", "RBC", False),
        ("platelet", "Platelets", False),
        ("knives", "knife", True),
        ("bottles of water", "bottle of water", True),
        ("people", "person", True),
        ("jelly fish", "jellyfish", False),
        *((name.lower(), name, False) for name in NAMES),
    ],
)
def test_a_class_is_known_in_other_wordings(phrase, name, plural):
    assert Wordings(NAMES).by_words(phrase) == Match(NAMES.index(name), plural)


@pytest.mark.parametrize(
    "phrase", ["black pawn", "shark fin", "no shark", "capes", "c", "00", "the", "?", "water"]
)
def test_other_phrases_are_no_class(phrase):
    assert Wordings(NAMES).by_words(phrase) is None


def test_a_description_does_not_spell_out_a_name_in_capitals():
    assert Wordings(["CAT", "WBC"]).by_words("a child at table") is None


@pytest.mark.parametrize("phrase", ["red ball cap", "the leftmost red ball cap"])
def test_initials_count_only_in_a_phrase_that_is_near_some_class(phrase):
    names = ["RBC", "Platelets"]
    near, far = (
        match_class(Wordings(names), Selector(names), phrase, [0.1, cosine])
        for cosine in (0.4, 0.1)
    )
    assert near.place == 0 and far is None


def test_only_plain_words_are_synonyms():
    wordings, near = Wordings(["couch", "grey car", "sku12"]), np.eye(3) * 0.95
    assert wordings.by_meaning("sofa", near[0]) == Match(0)
    for phrase, cosines in [
        ("chair", near[0] * 0.8),
        ("沙发", near[0]),
        ("white car", near[1]),
        ("sku13", near[2]),
    ]:
        assert wordings.by_meaning(phrase, cosines) is None
