"""Tests on real photos and annotations, in the folder that CITE_TEST_DATA names."""

import csv
import json
import runpy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, groupby, islice
from pathlib import Path

import pytest
import torch
from formats import WRITERS, contents, read
from PIL import Image, ImageDraw
from scripts import PROJECT
from test_bench import write

import cite
from cite.boxes import from_xywh, iou
from cite.cli.main import main
from cite.datasets import DATASETS, recognise
from cite.features import PROPOSERS
from cite.matching.encoders import DEFAULT_ENCODER
from cite.matching.matcher import METHODS
from cite.pipeline.cache import Cache
from cite.pipeline.index import open_index


def index_of(name, root, **settings):
    return open_index(DATASETS.build({"name": name, "root": root, **settings}), Cache())


def phrase_counts(index):
    return [int(samples.phrase_counts.sum()) for samples in index.splits.values()]


def test_flickr30k_counts_and_independent_boxes(real_data):
    root = real_data / "flickr30k-official"
    with ThreadPoolExecutor(16) as pool:  # from a cold disk, one file at a time takes far longer
        list(
            pool.map(
                lambda files: [*map(Path.read_bytes, files)],
                batched(root.glob("*/*.*"), 500, strict=False),
            )
        )
    index = index_of("flickr30k", root)
    assert phrase_counts(index) == [427_226, 14_433, 14_481]
    rows = json.loads((real_data / "flickr30k-official/independent_test_boxes.json").read_text())
    wanted = Counter(
        (
            row["image"].partition("#")[0],
            from_xywh([row["box"][0] - 1, row["box"][1] - 1, *row["box"][2:]]),
        )
        for row in rows
    )
    assert (
        Counter((s.id, tuple(p.targets[0])) for s in index.splits["test"] for p in s.phrases)
        == wanted
    )


def test_referit_counts_and_proposal_file(real_data):
    index = index_of("referit", real_data / "referit")
    assert phrase_counts(index) == [54_134, 5_842, 60_105]
    sample = next(sample for sample in index.splits["test"] if sample.id == "40429")
    photo = Image.open(real_data / "referit/sample/40429.jpg")
    proposer = PROPOSERS.build(
        {"name": "files", "folder": real_data / "referit/sample", "corners": "inclusive0"}
    )
    boxes = proposer.propose(photo, "40429").boxes
    assert (
        sample.size == photo.size
        and len(boxes) == 100
        and boxes[0].tolist() == [126, 234, 201, 306]
    )


@pytest.mark.parametrize(("version", "regions"), [("v1.0_sample", 1288), ("v1.2_sample", 1278)])
def test_visual_genome_versions(real_data, tmp_path, version, regions):
    root = real_data / "visual_genome" / version
    assert index_of("visual_genome", root).notes["photos outside every split"] == 5
    (tmp_path / "split.json").write_text('{"train": [1, 2, 3, 4, 5]}')
    index = index_of("visual_genome", root, split_file=tmp_path / "split.json")
    assert phrase_counts(index) == [regions]
    first = index.splits["train"][0]
    assert first.size == (800, 600)
    assert first.phrases[1][:2] == ("shade is along the street", [[194, 372, 376, 481]])


@pytest.mark.parametrize("write", WRITERS)
def test_real_photos_in_each_format(real_data, tmp_path, write):
    source = read("flickr30k", real_data / "flickr30k-tiny")
    assert contents(*read(write(*source, tmp_path), tmp_path)) == contents(*source)


def test_the_real_coco_folder_trains(real_data, run, on_detector):
    for recipe in (["recipe=demo", "trainer.max_epochs=1"], on_detector):
        metrics, _ = run(
            "dataset=coco", f"dataset.root={real_data / 'coco'}", "dataset.train_photos=10", *recipe
        )
        assert (
            metrics["split"] == "val"
            and metrics["images"] >= 48
            and "person" in metrics["by_category"]
        )


@pytest.mark.parametrize("assign", ["learned", "kmeans", "coarse", "random"])
def test_the_paper_recipe_on_real_photos(real_data, run, assign, monkeypatch):
    monkeypatch.setattr("cite.features.hglmm.HUB_WORDS", 600)
    settings = [
        "dataset.train_photos=20",
        "regions.side=192",
        "proposals.count=100",
        "model.M=16",
        "optim.lr=1e-3",
        "optim.batch_size=50",
        "trainer.max_epochs=5",
        "detector_baseline=false",
    ]
    metrics, _ = run(
        "dataset=flickr30k",
        f"dataset.root={real_data / 'flickr30k-tiny'}",
        f"assign={assign}",
        *settings,
    )
    assert metrics["oracle_recall"] > 0.7
    assert metrics["accuracy"] > 2 * metrics["baselines"]["random_proposal"]


def test_the_bundled_model_on_real_photos(real_data, tmp_path, predictions):
    grounder, root = cite.load(), real_data / "flickr30k-tiny"
    metrics = cite.evaluate("bundled", root, run_dir=tmp_path)
    assert metrics["accuracy"] > max(0.7, metrics["baselines"]["detector"])
    for image, of_image in islice(groupby(predictions(tmp_path), lambda row: row["image"]), 3):
        encoded = grounder.encode(root / f"flickr30k-images/{image}.jpg")
        for caption, of_caption in groupby(of_image, lambda row: row["caption"]):
            rows = list(of_caption)
            for key, given in {"box": None, "box_with_caption": caption}.items():
                hits = grounder.ground(encoded, [row["phrase"] for row in rows], given)
                assert [hit.box for hit in hits] == [
                    pytest.approx(row[key], abs=0.5) for row in rows
                ]


def balls(size, boxes):
    picture = Image.new("RGB", size, (235, 235, 228))
    for box in boxes:
        ImageDraw.Draw(picture).ellipse(box, "red", "black")
    return picture


def test_the_bundled_model_finds_each_of_a_crowd_by_name_and_by_example(real_data):
    boxes = [(x, y, x + 70, y + 70) for x in range(30, 600, 100) for y in range(30, 500, 100)]
    grounder, photo = cite.load(), balls((630, 530), boxes)
    box, crop = cite.Example(photo, boxes[7], "this"), cite.Example(photo.crop(boxes[7]))
    hits = grounder.detect(photo, ["red ball", crop, "dog", box])
    assert hits.counts == {"red ball": 30, "example": 30, "dog": 0, "this": 30}
    assert (iou(torch.tensor(boxes), torch.tensor(hits.boxes)) > 0.7).sum(1).tolist() == [3] * 30
    best = grounder.ground(photo, crop)
    assert iou(torch.tensor(boxes), torch.tensor(best.boxes)).max() > 0.7


def test_the_bundled_model_reads_positions_colours_and_denials(real_data):
    left, middle, right = ((x, 200, x + 120, 320) for x in (40, 260, 480))
    picture = balls((640, 480), [left, right])
    ImageDraw.Draw(picture).ellipse(middle, "blue", "black")
    wanted = {
        "the ball on the left": left,
        "the rightmost ball": right,
        "second ball from the left": middle,
        "the ball that is not red": middle,
        "in this picture that i took last week i would like you to find the blue ball": middle,
        "the red ball to the right of the blue ball": right,
    }
    *hits, green, nonsense = cite.load().ground(picture, [*wanted, "a green ball", "qzxw vbnmk"])
    overlaps = iou(torch.tensor([hit.box for hit in hits]), torch.tensor([*wanted.values()]))
    assert overlaps.diag().min() > 0.7 and all(hit.present for hit in hits)
    assert not green.present and not nonsense.present and max(green.score, nonsense.score) < 0.4


def test_presence_does_not_turn_on_the_precision(real_data):
    photo = real_data / "flickr30k-tiny/flickr30k-images/3601843201.jpg"  # with a near-tie
    fast, plain = (cite.load(precision=p).ground(photo, "A man")[0] for p in (None, "float32"))
    assert fast.presence == pytest.approx(plain.presence, abs=0.1)


def test_a_small_object_in_a_large_photo_takes_tiles(real_data):
    box = (2000, 500, 2020, 520)
    grounder = cite.load()
    photo = grounder.encode(balls((2700, 768), [box]))
    whole, (closer,), (found,) = (
        iou(torch.tensor([box]), torch.tensor(hits.boxes))[0].tolist()
        for hits in (
            grounder.ground(photo, "a red ball", tiles=0),
            grounder.ground(photo, "a red ball"),
            grounder.detect(photo, "a red ball"),
        )
    )
    assert whole[0] < 0.5 < closer == found


@pytest.mark.parametrize(
    ("folder", "name"),
    {
        "flickr30k-tiny": "flickr30k",
        "coco": "coco",
        "coco-large": "coco",
        "refcoco": "table",
        "referit": "referit",
        "visual_genome/v1.2_sample": "visual_genome",
    }.items(),
)
def test_real_folders_are_recognised(real_data, folder, name):
    assert recognise(real_data / folder) == name


def test_the_decomposer_finds_the_annotated_phrases(real_data):
    tagger = runpy.run_path(str(PROJECT / "benchmarks/tagger.py"))
    assert tagger["f1"](real_data / "flickr30k", "test") > 0.85


def test_matching_on_comvg_rows_in_both_formats(real_data, tmp_path, capsys, monkeypatch):
    # Encoding all the stock descriptions would take half a minute.
    monkeypatch.setattr(METHODS["default"], "descriptions", METHODS["default"].descriptions[::10])
    with (real_data / "comvg/ComVG.csv").open() as file:
        rows = list(csv.DictReader(file))[:1200:600]
    write(tmp_path / "ComVG.csv", rows)
    for row in rows:
        row |= {
            f"{kind}_neg": row["neg_value"].startswith(kind) for kind in ("subj", "verb", "obj")
        }
        row |= {"pos_url": "", "neg_url": ""}
    write(tmp_path / "svo_probes.csv", rows)
    results = []
    for name in ("comvg", "svo"):
        main(
            [
                "bench",
                name,
                str(tmp_path),
                "--images",
                str(real_data / "comvg/comvg_images"),
                "--json",
            ]
        )
        results.append(json.loads(capsys.readouterr().out)["methods"])
    assert results[0] == results[1] and results[0]["default"]["accuracy"] > 0.6

    # The fastest precision against the library in float32, on the real weights.
    from transformers import AutoModel, AutoProcessor

    photo = real_data / f"comvg/comvg_images/{rows[0]['pos_image_id']}.jpg"
    caption = rows[0]["sentence"]
    options = {"padding": "max_length", "return_tensors": "pt"}
    inputs = AutoProcessor.from_pretrained(DEFAULT_ENCODER)(Image.open(photo), caption, **options)
    plain = AutoModel.from_pretrained(DEFAULT_ENCODER).requires_grad_(False)(**inputs)
    wanted = float(plain.image_embeds @ plain.text_embeds.T)
    assert cite.Matcher().match(photo, caption, "global").score == pytest.approx(wanted, abs=0.006)


def test_retrieval_on_the_coco_folder(real_data, tiny_siglip, tiny_detectors, capsys):
    models = ["--encoder", tiny_siglip, "--detector", str(tiny_detectors["owlvit"])]
    main(["bench", "coco", str(real_data / "coco"), "--paper", "--json", *models])
    result = json.loads(capsys.readouterr().out)
    assert (result["rows"], result["images"], result["unreadable_images"]) == (50, 50, [])
