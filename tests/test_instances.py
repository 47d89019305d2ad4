"""Training on labels that list every object, and `detect`, over a tiny random detector."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from test_export import PHRASES, as_pillow
from torchvision.models import resnet18

import cite
from cite.boxes import enclose, iou
from cite.cli.main import main
from cite.cli.summary import describe
from cite.datasets import DATASETS, Phrase, Sample, recognise
from cite.features.dino import DEVIATION, MEAN, Dino
from cite.model import ASSIGNMENTS, NETWORKS, Sizes
from cite.pipeline.batches import build_queries
from cite.pipeline.phrase_store import PhraseStore
from cite.runtime import Runtime, choose_device
from cite.training.classes import are_classes
from cite.training.config import compose
from cite.training.experiment import suited_to_labels
from cite.training.module import GroundingModule

CLASSES = {"red-disc": "red", "BB7": "blue"}
OTHERS = ["a raccoon", "green disc", "two men"]
QUICK = ["trainer.max_epochs=1", "trainer.limit_train_batches=2"]


def write_yolo(root, counts, size=(128, 128), side=28):
    """Up to three discs a photo. Every sixth has none, and no label file."""
    chance = np.random.default_rng(0)
    for split, count in counts.items():
        for kind in ("images", "labels"):
            (root / split / kind).mkdir(parents=True)
        for number in range(count):
            photo, rows = Image.new("RGB", size, (235 - number, 230, ord(split[1]) + 120)), []
            for cell in chance.permutation(9)[: 3 * (number % 6 != 1)]:
                x, y = (np.array(divmod(cell, 3)) + 0.5) / 3 * size + chance.uniform(-5, 5, 2)
                kind, half = chance.integers(2), side / 2
                box = x - half, y - half, x + half - 1, y + half - 1
                ImageDraw.Draw(photo).ellipse(box, [*CLASSES.values()][kind])
                rows.append(f"{kind} {x / size[0]} {y / size[1]} {side / size[0]} {side / size[1]}")
            photo.save(root / split / f"images/{split}{number}.png")
            if rows:
                (root / split / f"labels/{split}{number}.txt").write_text("\n".join(rows))
    (root / "data.yaml").write_text(f"names: {[*CLASSES, 'unused']}")
    return root


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    return write_yolo(tmp_path_factory.mktemp("discs"), {"train": 24, "valid": 6, "test": 6})


@pytest.fixture(scope="module")
def tiny_dino(tmp_path_factory):
    return tiny_models.dino(tmp_path_factory.mktemp("dino"))


@pytest.fixture(scope="module")
def head(tiny_detectors, tiny_dino):
    detector = [f"detector.model={tiny_detectors['owlvit']}", "detector.precision=float32"]
    encoder = [f"model.encoder={tiny_dino}", "model.encoder_cells=8"]
    return [
        *detector,
        *encoder,
        "model.refiner=null",
        "model.crops=8",
        "model.hidden=32",
        "model.M=16",
    ]


@pytest.fixture(scope="module")
def taught(run, discs, head):
    return run(f"dataset.root={discs}", *head, "trainer.max_epochs=1", "optim.lr=1e-2")


@pytest.fixture
def photo(discs):
    """With several red discs."""
    labels = sorted((discs / "test/labels").iterdir())
    found = next(p for p in labels if sum(row[0] == "0" for row in p.read_text().splitlines()) > 1)
    return discs / f"test/images/{found.stem}.png"


def test_a_labelled_folder_alone_gives_a_detector(taught, discs):
    metrics, folder = taught
    own, grounder = metrics["detection"], cite.load(folder)
    assert metrics["ap50"] > 0.8 and metrics["ap"] > 0.3 > 3 * own["untrained"]["ap"]
    assert (own["images"], own["objects"], metrics["train_images"]) == (6, 15, 24)
    assert grounder.classes == list(CLASSES) and own["ap_by_class"].keys() == CLASSES.keys()
    assert f"{metrics['ap']:.1%}" in describe(metrics, folder).partition("AP on test")[2]

    right = shown = 0
    samples = [
        s for split, s in DATASETS.build({"name": "yolo", "root": discs}).read() if split == "test"
    ]
    for sample, hits in zip(samples, grounder.detect(discs / "test/images"), strict=True):
        shown += len(hits)
        for phrase in sample.phrases:
            found = torch.from_numpy(hits.boxes[np.array(hits.phrases) == phrase.text])
            right += int((iou(torch.tensor(phrase.boxes), found) >= 0.5).any(1).sum())
    assert (own["precision"], own["recall"]) == pytest.approx((right / shown, right / 15))
    background = discs / "test/images/test1.png"
    assert grounder.detect(background).counts == dict.fromkeys(CLASSES, 0)
    assert not grounder.ground(background, list(CLASSES)).present.any()


def test_one_recurring_phrase_with_no_absent_row_gets_a_sound_threshold(
    run, table, discs, head, tmp_path
):
    rows = (table / "parts.csv").read_text().replace("shim 4", "bushing")
    (tmp_path / "one.csv").write_text(rows)
    data = f"dataset.root={tmp_path}", f"dataset.images={table}"
    grounder = cite.load(
        run(*data, *head, *QUICK, "trainer.limit_train_batches=30", "optim.lr=1e-2")[1]
    )
    hits = grounder.ground([discs / f"test/images/test{n}.png" for n in range(3)], "bushing")
    assert [hit.present for (hit,) in hits] == [True, False, True]


def test_the_labels_choose_the_network(discs, shapes_root):
    def chosen(*overrides, recorded=None):
        config = suited_to_labels(compose("train", overrides), recorded)
        return config.values["model"]["name"], config.values["model"]["K"]

    assert chosen(f"dataset.root={discs}", "model.K=2") == ("instances", 2)
    assert chosen(f"dataset.root={discs}", "model.shortlist=5")[0] == "reader"
    assert chosen(f"dataset.root={discs}", recorded="ranker")[0] == "ranker"
    assert chosen(f"dataset.root={discs}", recorded="reader")[0] == "reader"
    assert chosen(f"dataset.root={shapes_root}", "recipe=detector")[0] == "reader"


def test_wordings_carry_over_and_phrases_do_not_disturb_each_other(taught, photo):
    grounder = cite.load(taught[1])
    alone = grounder.detect(photo, "red-disc")
    assert len(alone) > 1 and set(alone.presence) == {alone[0].score}
    among = grounder.detect(photo, ["a raccoon", "the Red discs", "bb7"])
    np.testing.assert_array_equal(among.boxes[among.class_ids == 1], alone.boxes)
    one, every = grounder.ground(photo, ["a red disc", "red discs"])
    assert one.box == pytest.approx(alone[0].box) and one.score == pytest.approx(alone[0].score)
    assert every.box == pytest.approx(enclose(alone.boxes.tolist()))
    assert len(grounder.detect(photo, "red-disc", threshold=0)) > len(alone)


def test_positions_and_relations_single_out_a_trained_class(taught, photo, discs):
    grounder = cite.load(taught[1])
    by_left = sorted(hit.box for hit in grounder.detect(photo, "red-disc"))
    asked = ["the topmost red disc", "leftmost red disc", "red disc on the right", "a raccoon"]
    top, left, right, _ = grounder.ground(photo, asked)
    assert (left.box, right.box) == (by_left[0], by_left[-1])
    assert top.box == min(by_left, key=lambda box: box[1] + box[3])
    assert grounder.detect(photo, asked[:3]).boxes.tolist() == [
        list(hit.box) for hit in (top, left, right)
    ]
    assert not grounder.ground(photo, "the fifth red disc from the left")[0].present
    background = discs / "test/images/test1.png"
    assert not grounder.detect(background, ["left bb7", "red disc without a bb7"])


def assert_same_answers(before, after, photo, phrases):
    """Asked beside a trained class, which must not disturb them."""
    for ask in (cite.Grounder.ground, lambda *given: cite.Grounder.detect(*given, threshold=0.01)):
        wanted = ask(before, photo, phrases)
        found = [
            hit for hit in ask(after, photo, [after.classes[-1], *phrases]) if hit.phrase in phrases
        ]
        assert len(found) == len(wanted) > 0
        for now, then in zip(found, wanted, strict=True):
            assert [*now.box, now.score, now.presence, now.present] == pytest.approx(
                [*then.box, then.score, then.presence, then.present], abs=2e-3
            )


def test_other_phrases_stay_as_the_bare_detector_has_them(taught, tiny_detectors, photo):
    bare = cite.load(tiny_detectors["owlvit"], precision="float32")
    assert_same_answers(bare, cite.load(taught[1]), photo, OTHERS)


@pytest.fixture(scope="module")
def table(discs, tmp_path_factory):
    """The same photos under other names, as a table of phrases."""
    root = tmp_path_factory.mktemp("table")
    dataset = DATASETS.build({"name": "yolo", "root": discs})
    rows = ["image,phrase,x0,y0,x1,y1,split"]
    for split, sample in dataset.read():
        shutil.copy(path := dataset.photo_path(sample), root)
        for phrase in sample.phrases:
            name = {"red-disc": "bushing", "BB7": "shim 4"}[phrase.text]
            rows += [",".join([path.name, name, *map(str, box), split]) for box in phrase.boxes]
    (root / "parts.csv").write_text("\n".join(rows))
    return root


@pytest.fixture(scope="module")
def stacked(run, trained_ranker, table, discs, head):
    """Free text, then a ranker on two phrases, then a head on two classes."""
    _, named = run(
        f"dataset.root={table}",
        f"init_from={trained_ranker[1]}",
        "model=ranker",
        "trainer.max_epochs=2",
    )
    return named, run(f"dataset.root={discs}", f"init_from={named}", *head[2:], *QUICK)[1]


def test_fine_tuning_forgets_nothing(trained_ranker, stacked, photo, tmp_path):
    first, second = cite.load(trained_ranker[1]), cite.load(stacked[0])
    third = cite.load(shutil.copytree(stacked[1] / "model", tmp_path / "moved"))
    assert third.classes == ["bushing", "shim 4", *CLASSES]
    assert second.ground(photo, "bushing") != first.ground(photo, "bushing")
    assert_same_answers(first, second, photo, OTHERS)
    assert_same_answers(second, third, photo, [*OTHERS, "bushing"])


def test_init_from_the_same_classes_goes_on_from_its_weights(run, taught, discs, table):
    metrics, folder = run(f"dataset.root={discs}", f"init_from={taught[1]}", *QUICK)
    assert metrics["val_ap"] >= taught[0]["val_ap"] - 1e-6 and cite.load(folder).model.base is None
    with pytest.raises(cite.CiteError, match="learned classes"):
        run(f"dataset.root={table}", f"init_from={taught[1]}", "model=ranker")


def test_onnx_detects_and_grounds_as_the_package(stacked, taught, photo, tmp_path, monkeypatch):
    from cite.export.onnx_graphs import export_onnx
    from cite.export.onnx_runner import OnnxGrounder

    for encoder in ("detector", "dino"):
        monkeypatch.setattr(f"cite.features.{encoder}.stretched", as_pillow)
    model = cite.load(taught[1], "cpu").model
    model.base = cite.load(stacked[0], "cpu").model
    export_onnx(model, tmp_path / "out")
    portable, grounder = OnnxGrounder(tmp_path / "out"), cite.Grounder(model)
    phrases = ["red discs", "BB7", "bushing", *PHRASES, "the two red discs on the left"]
    phrases += ["red disc that is not next to a bb7", "the fifth bb7"]
    found = portable.detect(Image.open(photo), phrases, 0.02) + portable.ground(
        Image.open(photo), phrases
    )
    wanted = grounder.detect(photo, phrases, 0.02) + grounder.ground(photo, phrases)
    for row, hit in zip(found, wanted, strict=True):
        assert row["phrase"] == hit.phrase and row["score"] == pytest.approx(hit.score, abs=2e-3)
        assert row.get("presence", hit.presence) == pytest.approx(hit.presence, abs=2e-3)
        assert row["box"] == pytest.approx(hit.box, abs=0.2)
    command = [
        sys.executable,
        "-c",
        "import runpy, sys; sys.modules.update(torch=None, cite=None); del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')",
    ]
    done = subprocess.run(
        [*command, tmp_path / "out/ground.py", "--detect", photo], capture_output=True, check=True
    )
    assert json.loads(done.stdout) == portable.detect(Image.open(photo)) != []


def test_the_command_counts_labels_and_passes_over_a_bad_photo(taught, discs, tmp_path, capsys):
    photos = shutil.copytree(discs / "test/images", tmp_path / "photos")
    wanted = cite.load(taught[1]).detect(photos)
    command = ["detect", str(photos), "--checkpoint", str(taught[1])]
    (photos / "test3b.png").write_text("no photo")
    with pytest.raises(SystemExit, match="1 of the 7 photos"):
        main([*command, "--json", "--labels", str(tmp_path / "out"), "--format", "voc"])
    printed = capsys.readouterr()
    assert "test3b.png" in printed.err
    assert json.loads(printed.out) == [
        {"image": str(hits.photo), "phrase": hit.phrase, "box": list(hit.box), "score": hit.score}
        for hits in wanted
        for hit in hits
    ]
    written = DATASETS.build({"name": recognise(tmp_path / "out"), "root": tmp_path / "out"})
    samples = sorted((sample for _, sample in written.read()), key=lambda sample: sample.file)
    for sample, hits in zip(samples, wanted, strict=True):
        assert {phrase.text: len(phrase.boxes) for phrase in sample.phrases} == {
            name: count for name, count in hits.counts.items() if count
        }
    assert len(cite.load(taught[1]).detect(photos)) == 6

    main(
        [
            "detect",
            str(photos / "test0.png"),
            "red discs",
            *command[2:],
            "--out",
            str(tmp_path / "a.png"),
        ]
    )
    assert f"Found: red discs {wanted[0].counts['red-disc']}" in capsys.readouterr().out
    for more, message in {
        ("--labels", str(discs)): "never replace",
        ("--threshold", "50"): "from 0 to 1",
        ("--format", "yolo"): "goes with --labels",
        ("--example", f"{photos}/test0.png:1,2,3"): "four numbers",
        ("--example", f"tin={photos}/test0.png:500,0,600,9"): "The box of tin",
    }.items():
        with pytest.raises(SystemExit, match=message):
            main([*command, *more])


def test_any_model_detects_given_phrases(trained, trained_ranker, tiny_detectors, photo):
    bare = cite.load(tiny_detectors["owlvit"], precision="float32").detect(photo, OTHERS, 0.01)
    assert cite.load(trained_ranker[1]).detect(photo, OTHERS, 0.01) == bare != []
    paper = cite.load(trained[1])
    assert paper.detect(photo, "red circle", 0)[0].box == paper.ground(photo, "red circle")[0].box
    with pytest.raises(cite.CiteError, match="no classes"):
        paper.detect(photo)


def test_tiny_objects_in_large_photos_are_trained_on_in_tiles(run, head, tmp_path):
    root = write_yolo(tmp_path, {"train": 1, "valid": 1}, size=(1536, 120), side=20)
    resnet = tmp_path / "resnet"
    resnet.mkdir()
    save_file(weights := resnet18().state_dict(), resnet / "model.safetensors")
    for tiles, count in {"null": 0, "true": 12}.items():
        settings = f"model.tiles={tiles}", f"model.refiner={resnet}"
        grounder = cite.load(run(f"dataset.root={root}", *head, *QUICK, *settings)[1])
        encoded = grounder.encode(root / "valid/images/valid0.png")
        grounder.detect(encoded)
        assert sum(len(regions.tiles) for regions in encoded.tiled.values()) == count
    stem = grounder.model.network.refiner.backbone["conv1"].weight
    assert torch.equal(stem.cpu(), weights["conv1.weight"])


def test_a_stopped_run_ends_as_one_left_alone(run, discs, head, tmp_path, monkeypatch):
    settings = [
        f"dataset.root={discs}",
        *head,
        *QUICK,
        "trainer.max_epochs=2",
        "trainer.accelerator=cpu",
    ]
    whole, _ = run(*settings)

    def stop(module):
        if module.current_epoch == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GroundingModule, "on_train_epoch_start", stop)
        cite.train(None, *settings, run_dir=tmp_path)
    resumed = cite.train(None, *settings, run_dir=tmp_path).metrics
    assert resumed["resumed_from_epoch"] == 1 and resumed["detection"] == whole["detection"]


@pytest.mark.parametrize("assign", ["learned", "kmeans", "random"])
def test_what_the_labels_leave_open_teaches_nothing(taught, photo, assign):
    grounder = cite.load(taught[1], "cpu")
    regions, model = grounder.encode(photo).regions, grounder.model
    settings = NETWORKS.build(model.config.network)
    network = settings.build(Sizes(*model.config.sizes), ASSIGNMENTS.build({"name": assign}))

    def pushes(phrases, ignored=()):
        """For each class, whether the loss has a gradient on any of its logits."""
        sample = Sample("", "", None, phrases, ignored=ignored)
        batch = build_queries([regions], [sample], PhraseStore(model.source))
        network.zero_grad()
        losses = settings.criterion(network.assigner)(network.forward_training(batch), batch)
        sum(losses.values()).backward()
        return (network.classifier.classes.bias.grad != 0).tolist()

    absent = [Phrase("red-disc", []), Phrase("bb7", [])]
    assert pushes(absent) == [True, True]
    assert pushes(absent[:1]) == [True, False]
    assert pushes(absent, [("red-disc", (0, 0, 128, 128))]) == [False, True]


@pytest.mark.parametrize(("precision", "least"), [("float32", 0.9999), ("auto", 0.99)])
def test_dino_matches_transformers(tiny_dino, precision, least):
    pixels = torch.randint(256, (64, 64, 3), dtype=torch.uint8)
    normal = (pixels / 255 - torch.tensor(MEAN)) / torch.tensor(DEVIATION)
    model = transformers.Dinov2Model.from_pretrained(tiny_dino)
    grid = model(normal.permute(2, 0, 1)[None]).last_hidden_state[0, 1:].view(8, 8, -1)
    # The middle of the second box is two cells wide and one high.
    boxes = torch.tensor([[5.4, 2.4, 5.6, 2.6], [2 - 1 / 0.7, 6, 2 + 1 / 0.7, 7]]) / 8
    encoder = Dino(model=tiny_dino, cells=8, precision=precision)
    encoder.use(Runtime(choose_device()))
    found = encoder.describe(Image.fromarray(pixels.numpy()), boxes).cpu()
    wanted = torch.stack([grid[2, 5], grid[6, 1:3].mean(0)])
    assert torch.cosine_similarity(found, wanted).min() > least


def test_an_exported_head_needs_nothing_else(taught, tiny_dino, photo, tmp_path):
    wanted = cite.load(taught[1]).detect(photo)
    main(["export", str(tmp_path / "out"), "--checkpoint", str(taught[1])])
    away = shutil.move(tiny_dino, tmp_path / "away")
    try:
        assert cite.load(tmp_path / "out").detect(photo) == wanted != []
    finally:
        shutil.move(away, tiny_dino)


def test_which_labels_are_classes():
    def samples(*texts, boxes=1, **fields):
        return [Sample("", "", None, [Phrase(t, [(0, 0, 1, 1)] * boxes, **fields)]) for t in texts]

    assert are_classes(samples(*["valve", "pump"] * 3))
    assert not are_classes(samples("the left valve", "a pump", "a valve"))
    assert not are_classes(samples(*["valve"] * 6, boxes=2))
    assert not are_classes(samples(*["valve"] * 6, caption="a valve leaks"))
    assert are_classes([sample._replace(exhaustive=True) for sample in samples("a", "b")])


def test_a_class_that_looks_like_a_list_is_asked_as_one(taught):
    grounder = cite.load(taught[1])
    grounder.model.config.classes[0] = "red . disc"
    assert grounder.prompts_to_detect(None) == ["red . disc", "BB7"]
    assert grounder.prompts_to_detect("blue . disc") == ["blue", "disc"]
