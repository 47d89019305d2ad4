"""The head that reads words, over a tiny random detector."""

import json
import logging
import shutil

import pytest
import torch
from PIL import Image
from test_export import as_pillow
from test_instances import write_yolo

import cite
from cite.boxes import iou
from cite.cli.main import main
from cite.datasets import DATASETS
from cite.model.relations import rival_cues
from cite.pipeline.batches import asking, build_queries
from cite.regions import Regions

PHRASES = ["the disc on the left", "a red disc that is not above the bb7", "bb7", "two men"]


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    return write_yolo(tmp_path_factory.mktemp("discs"), {"train": 48, "valid": 6, "test": 18})


@pytest.fixture(scope="module")
def taught(run, discs, on_detector):
    settings = "trainer.max_epochs=18", "optim.batch_size=64", "optim.lr=6e-3"
    return run(f"dataset.root={discs}", *on_detector, *settings, "assign=kmeans", "model.K=2")[1]


@pytest.fixture
def photo(discs):
    return discs / "test/images/test0.png"


def test_class_labels_alone_teach_positions(taught, discs):
    grounder, dataset = cite.load(taught), DATASETS.build({"name": "yolo", "root": discs})
    hits = []
    for sample in (sample for split, sample in dataset.read() if split == "test"):
        for phrase in sample.phrases:
            left, *_, right = sorted([*phrase.boxes, *phrase.boxes[:1]])
            if right[0] - left[0] > 20:
                asked = [f"the leftmost {phrase.text}", f"{phrase.text} on the right"]
                found = grounder.ground(dataset.photo_path(sample), asked).boxes
                hits += (
                    iou(torch.tensor(found), torch.tensor([left, right])).diag() >= 0.5
                ).tolist()
    assert len(hits) >= 16 and sum(hits) >= 0.75 * len(hits)  # ignoring the side gives a half
    metrics = json.loads((taught / "metrics.json").read_text())
    assert metrics["ap"] > metrics["detection"]["untrained"]["ap"] + 0.2


def test_a_phrase_about_another_thing_is_answered_as_before(taught, tiny_detectors, photo):
    bare, asked = cite.load(tiny_detectors["owlvit"], precision="float32"), "a cat left of the bb7"
    assert cite.load(taught).ground(photo, asked) == bare.ground(photo, asked)


def test_free_text_alone_leaves_detection_to_the_detector(trained_reader, tiny_detectors, photo):
    bare = cite.load(tiny_detectors["owlvit"], precision="float32").detect(photo, PHRASES, 0.01)
    assert cite.load(trained_reader[1]).detect(photo, PHRASES, 0.01) == bare != []


def test_a_name_that_it_never_learned_is_left_to_the_detector(taught, tiny_detectors, photo):
    model, bare = cite.load(taught).model, cite.load(tiny_detectors["owlvit"], precision="float32")
    model.config.classes, model.config.detected = [], model.config.classes  # as from a mixture
    new, learned = (
        ["a shark", "sharks"],
        ["a red disc", "red discs", "a small bb7", "the leftmost shark"],
    )
    found = cite.Grounder(model).detect(photo, new + learned, 0.01)
    for phrase in new + learned:
        own = [hit.score for hit in found if hit.phrase == phrase]
        untrained = bare.detect(photo, phrase, 0.01).scores.tolist()
        assert own and (own == pytest.approx(untrained, abs=1e-3)) == (phrase in new)


def test_phrases_do_not_disturb_each_other(trained_reader, taught, photo):
    for grounder in map(cite.load, (trained_reader[1], taught)):
        encoded = grounder.encode(photo)
        for ask in (grounder.ground, lambda *given, g=grounder: g.detect(*given, 0.01)):
            alone = [hit for phrase in PHRASES for hit in ask(encoded, phrase)]
            for one, among in zip(alone, ask(encoded, PHRASES), strict=True):
                assert [*one.box, one.score] == pytest.approx([*among.box, among.score], abs=0.02)


def test_the_last_word_of_a_long_phrase_is_read(trained_reader, tiny_detectors, photo, caplog):
    opening = "in this picture that i took last week i would like you to find the"
    red, blue = cite.load(trained_reader[1]).ground(photo, [f"{opening} red", f"{opening} blue"])
    assert red.score != blue.score and not caplog.records
    with caplog.at_level(logging.WARNING):
        red, blue = cite.load(tiny_detectors["owlvit"]).ground(
            photo, [f"{opening} red", f"{opening} blue"]
        )
    assert red.score == blue.score and "find the blue'" in caplog.text


def test_detect_warns_of_the_words_that_its_template_pushes_out(tiny_detectors, photo, caplog):
    bare, phrase = cite.load(tiny_detectors["owlvit"]), "speckled hen beside wheelbarrow"
    bare.ground(photo, phrase)
    assert not caplog.records
    bare.detect(photo, phrase)
    assert "cannot read" in caplog.text


def test_a_list_is_several_phrases_and_another_script_is_refused(trained_reader, photo, capsys):
    command = ["ground", str(photo), "--checkpoint", str(trained_reader[1]), "--json"]
    main([*command, "red circle . blue square ."])
    rows = json.loads(capsys.readouterr().out)
    assert [row["phrase"] for row in rows] == ["red circle", "blue square"]
    with pytest.raises(SystemExit, match="CJK script"):
        main([*command, "蓝色的球"])
    with pytest.raises(cite.CiteError, match="CYRILLIC script"):
        cite.load(trained_reader[1]).detect(photo, "мяч")


def test_presence_survives_a_near_tie(trained_reader, photo):
    """Two unlike regions with one box and nearly one logit take turns at being the best."""
    model = cite.load(trained_reader[1], "cpu").model
    regions = model.source.encode_photo(Image.open(photo), "")
    key = model.words.features(["red circle"]).keys[0]
    best, other = (regions.features @ key).argsort(descending=True)[[0, -1]].tolist()
    regions = Regions(regions.boxes.clone(), regions.features, regions.size)
    regions.boxes[other] = regions.boxes[best]

    def outputs(lead):
        features = regions.features.clone()
        features[other, -1] += (features[best] - features[other]) @ key + lead
        changed = Regions(regions.boxes, features, regions.size)
        return model.outputs(build_queries([changed], [asking(["red circle"])], model.words))

    assert outputs(0.002).presence.item() == pytest.approx(
        outputs(-0.002).presence.item(), abs=0.05
    )


def test_rivals_are_counted_once_each():
    row = [[x, 0.4, x + 0.1, 0.5] for x in (0.1, 0.105, 0.4, 0.7)]  # the first two are one thing
    boxes = torch.tensor([row])
    cues = rival_cues(boxes, iou(boxes, boxes), torch.ones(1, 4), torch.full((1, 4), 0.25))
    on_the_left = -((cues[0, :, 0] + 1) / 2).log() / 2.5
    assert on_the_left.tolist() == pytest.approx([0, 0, 1, 2], abs=0.02)


def test_a_large_photo_is_detected_in_tiles(taught, photo):
    model = cite.load(taught, "cpu").model
    model.config.classes = []  # as if it had learned from free text too
    sheet = Image.new("RGB", (1536, 128), "white")
    sheet.paste(Image.open(photo), (1408, 0))
    grounder = cite.Grounder(model)
    encoded = grounder.encode(sheet)
    tiled, whole = (grounder.detect(encoded, PHRASES, 0.0, tiles) for tiles in (12, 0))
    assert len(tiled) > len(whole) and (tiled.boxes[:, 2:] > tiled.boxes[:, :2]).all()


def test_onnx_reads_as_the_package(taught, photo, tmp_path, monkeypatch):
    from cite.export.onnx_graphs import export_onnx
    from cite.export.onnx_runner import OnnxGrounder

    monkeypatch.setattr("cite.features.detector.stretched", as_pillow)
    model, picture = cite.load(taught, "cpu").model, Image.open(photo)
    model.config.calibration = model.config.calibration.model_copy(
        update={"unsure": 0.9, "support": (0.5, 0.5)}
    )
    phrases = [*PHRASES, "bb7 on the left . the red discs not on a square"]

    def assert_same(portable):
        grounder = cite.Grounder(model)
        found = portable.detect(picture, phrases, 0.05) + portable.ground(picture, phrases)
        wanted = grounder.detect(photo, phrases, 0.05) + grounder.ground(photo, phrases)
        for row, hit in zip(found, wanted, strict=True):
            assert row["phrase"] == hit.phrase
            assert row["score"] == pytest.approx(hit.score, abs=5e-3)
            assert row["box"] == pytest.approx(hit.box, abs=0.2)

    export_onnx(model, tmp_path / "classes")
    assert_same(OnnxGrounder(tmp_path / "classes"))

    def copy(graph, inputs, outputs, path, **_):  # they are the same graphs, and slow to trace
        traced = tmp_path / "classes" / path.name.replace("words", "classes_0")
        shutil.copy(traced, path)
        for weights in traced.parent.glob(f"{traced.name}.data"):
            shutil.copy(weights, path.parent)

    monkeypatch.setattr("cite.export.onnx_graphs._write", copy)
    model.config.classes, model.config.scripts, model.config.detected = [], ["LATIN"], ["bb7"]
    export_onnx(model, tmp_path / "free")
    assert_same(portable := OnnxGrounder(tmp_path / "free"))
    with pytest.raises(ValueError, match="CJK"):
        portable.ground(picture, ["球"])
