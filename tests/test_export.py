import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

import cite
from cite.cli.main import main
from cite.export.onnx_runner import OnnxGrounder

PHRASES = ["a red circle", "The  BLUE\u200b square", "<|endoftext|> two", "word " * 40]


def as_pillow(photo, side, device):
    return torch.from_numpy(np.array(photo.resize((side, side), Image.Resampling.BICUBIC)))


@pytest.fixture
def photo(shapes_root, tmp_path):
    Image.open(shapes_root / "flickr30k-images/test0.jpg").resize((200, 130)).save(
        tmp_path / "a.png"
    )
    return tmp_path / "a.png"


def test_an_exported_folder_needs_nothing_else(
    run, small, on_detector, tiny_detectors, photo, tmp_path
):
    detector = shutil.copytree(tiny_detectors["owlvit"], tmp_path / "detector")
    _, folder = run(*small, *on_detector, f"detector.model={detector}")
    wanted = cite.load(folder).ground(photo, PHRASES)
    command = ["export", str(tmp_path / "out"), "--checkpoint", str(folder)]
    main(command)
    with pytest.raises(SystemExit, match="never overwrites"):
        main(command)
    shutil.rmtree(detector)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert cite.load(moved).ground(photo, PHRASES) == wanted


def test_onnx_gives_the_same_boxes(
    run, small, on_detector, tiny_detectors, photo, tmp_path, monkeypatch
):
    """Of OWLv2. test_instances.py exports the ranker of an OWL-ViT."""

    # Our resizing differs by one level in a few pixels, which tips a random detector's near-ties.
    monkeypatch.setattr("cite.features.detector.stretched", as_pillow)
    _, folder = run(
        *small,
        *on_detector,
        f"detector.model={tiny_detectors['owlv2']}",
        "assign=kmeans",
        "model=ranker",
    )
    # In a new interpreter, where no other test has imported what the exporter needs.
    export = ["cite", "export", tmp_path / "out", "--onnx", "--checkpoint", folder]
    done = subprocess.run([sys.executable, "-m", *export], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    found = OnnxGrounder(tmp_path / "out").ground(Image.open(photo), PHRASES)
    for row, hit in zip(found, cite.load(folder, "cpu").ground(photo, PHRASES), strict=True):
        assert row["box"] == pytest.approx(hit.box, abs=0.2)
        assert row["score"] == pytest.approx(hit.score, abs=2e-3)
        assert row["presence"] == pytest.approx(hit.presence, abs=2e-3)

    without_torch = "import runpy, sys; sys.modules.update(torch=None, cite=None); del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", without_torch, tmp_path / "out/ground.py", photo, *PHRASES]
    done = subprocess.run(command, capture_output=True, check=True)
    assert json.loads(done.stdout) == found and not done.stderr


def test_the_paper_recipe_has_no_onnx(trained, tmp_path):
    with pytest.raises(SystemExit, match="recipe=detector"):
        main(["export", str(tmp_path / "out"), "--onnx", "--checkpoint", str(trained[1])])


def test_pycocotools_loads_the_predictions(trained, predictions, tmp_path):
    main(["export", str(tmp_path / "out"), "--coco", str(trained[1])])
    truth = COCO(tmp_path / "out/annotations.json")
    results = truth.loadRes(str(tmp_path / "out/results.json"))
    first = predictions(trained[1])[0]
    for coco, (x0, y0, x1, y1) in ((truth, first["target"]), (results, first["box"])):
        assert coco.anns[1]["bbox"] == [x0, y0, x1 - x0, y1 - y0]
    assert truth.cats[results.anns[1]["category_id"]]["name"] == first["phrase"].lower()

    for image in truth.dataset["images"]:
        image["id"] += 500
    (tmp_path / "own.json").write_text(json.dumps(truth.dataset))
    main(
        [
            "export",
            str(tmp_path / "own"),
            "--coco",
            str(trained[1]),
            "--annotations",
            str(tmp_path / "own.json"),
        ]
    )
    assert json.loads((tmp_path / "own/results.json").read_text())[0]["image_id"] == 501


def test_a_photo_whose_id_is_its_file_keeps_that_name(tmp_path):
    rows = [
        {"image": name, "phrase": "a", "box": [0, 0, 1, 1], "score": 1}
        for name in ("p.jpg", "p.png")
    ]
    (tmp_path / "predictions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    main(["export", str(tmp_path / "out"), "--coco", str(tmp_path)])
    images = json.loads((tmp_path / "out/annotations.json").read_text())["images"]
    assert images == [{"id": 1, "file_name": "p.jpg"}, {"id": 2, "file_name": "p.png"}]
    assert [row["image_id"] for row in json.loads((tmp_path / "out/results.json").read_text())] == [
        1,
        2,
    ]
