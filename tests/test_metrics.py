import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import boxes, make_queries, plain_iou

from cite.boxes import enclose
from cite.datasets import Phrase, Sample
from cite.grounding.calibration import fit_calibration
from cite.grounding.metrics import Tally, bootstrap_interval, judge, whole_photo_hits
from cite.model import Outputs, decode


@given(
    st.lists(boxes(6), min_size=1, max_size=14),
    st.lists(st.lists(boxes(6), min_size=1, max_size=2), min_size=1, max_size=5),
)
def test_metrics_match_a_plain_count(proposals, annotated):
    targets = [enclose(parts) for parts in annotated]
    queries = make_queries([proposals], [[t] for t in targets], [0] * len(targets), size=(6, 6))
    queries.parts = make_queries([proposals], annotated, [0] * len(targets)).parts
    logits = torch.randn(len(targets), len(proposals))
    kinds = [["even", "all"] if number % 2 == 0 else ["all"] for number in range(len(targets))]
    tally = Tally()
    sample = Sample(
        "1",
        "",
        None,
        [Phrase("", parts, kind) for parts, kind in zip(annotated, kinds, strict=True)],
    )
    outputs = Outputs.independent(queries.proposals()[0], logits)
    measures = judge(queries, decode(outputs, top=10)) | {"whole_photo": whole_photo_hits(queries)}
    tally.add(sample, {name: values.tolist() for name, values in measures.items()})
    summary = tally.summary()

    ranked = [[proposals[place] for place in np.argsort(-row.numpy())] for row in logits]
    hits = [
        [plain_iou(box, target) >= 0.5 for box in row]
        for row, target in zip(ranked, targets, strict=True)
    ]
    assert summary["accuracy"] == np.mean([row[0] for row in hits])
    assert summary["recall_at"] == {
        str(k): np.mean([any(row[:k]) for row in hits]) for k in (1, 5, 10)
    }
    assert summary["oracle_recall"] == np.mean([any(row) for row in hits])
    assert summary["any_box_accuracy"] == np.mean(
        [
            any(plain_iou(row[0], part) >= 0.5 for part in parts)
            for row, parts in zip(ranked, annotated, strict=True)
        ]
    )
    assert summary["baselines"]["whole_photo"] == np.mean(
        [plain_iou((0, 0, 6, 6), t) >= 0.5 for t in targets]
    )
    assert summary["baselines"]["random_proposal"] == pytest.approx(np.mean(hits))
    assert summary["by_category"]["even"]["accuracy"] == np.mean([row[0] for row in hits[::2]])
    assert summary["by_category"]["all"]["phrases"] == summary["phrases"] == len(targets)


def test_the_interval_treats_a_photo_as_one_draw():
    low, high = bootstrap_interval(np.repeat([0, 20], 50), np.full(100, 20))
    # 100 independent draws give 0.5 +- 0.098; 2,000 would give +- 0.022.
    assert (low, high) == pytest.approx((0.402, 0.598), abs=0.015)


def test_calibration_recovers_the_true_odds():
    chance = np.random.default_rng(0)
    calibration = fit_calibration(chance.normal(3, 1, 6000), chance.normal(1, 1, 2000))
    assert (calibration.slope, calibration.intercept) == pytest.approx((2, -4), abs=0.25)
    assert calibration.threshold == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("hits", "phrases"), [([14], [19]), ([3] * 40, [3] * 40)])
def test_few_photos_or_equal_ones_give_no_false_certainty(hits, phrases):
    low, high = bootstrap_interval(np.array(hits), np.array(phrases))
    assert low < sum(hits) / sum(phrases) <= high + 1e-9 and high - low > 0.8 / len(hits)
