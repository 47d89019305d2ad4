import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from scripts import script

import cite
from cite.cli.main import main
from cite.errors import CiteError
from cite.grounding.run_folder import claim

OWN_LINES = ("Fitting", "Encoding", "Checking", "Training on", "Epoch")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_train_then_evaluate_and_never_overwrite(tmp_path):
    shapes = ["dataset.train=20", "dataset.val=5", "dataset.test=5"]
    trained = script("train.py", *shapes, "trainer.max_epochs=2", "run_dir=first", cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    assert (
        "Accuracy on test" in trained.stdout and "examples.png" in trained.stdout.splitlines()[-1]
    )
    assert all(line.startswith(OWN_LINES) for line in trained.stderr.splitlines()), trained.stderr
    files = snapshot(tmp_path / "first")

    evaluated = script(
        "cite-evaluate", "checkpoint=first/model", *shapes, "run_dir=second", cwd=tmp_path
    )
    assert evaluated.returncode == 0, evaluated.stderr
    assert (tmp_path / "second/predictions.jsonl").read_bytes() == files[
        tmp_path / "first/predictions.jsonl"
    ]

    refused = script(
        "evaluate.py", "checkpoint=first/model", *shapes, "run_dir=first", cwd=tmp_path
    )
    assert (
        refused.returncode == 1
        and "never overwritten" in refused.stderr
        and "Traceback" not in refused.stderr
    )
    assert snapshot(tmp_path / "first") == files


def test_a_busy_run_folder_is_refused(tmp_path):
    with claim(tmp_path), pytest.raises(CiteError, match="Another run"), claim(tmp_path):
        pass


@pytest.mark.parametrize("name", ["config.yaml", "predictions.jsonl", "examples.png", "model"])
def test_a_run_replaces_no_file_of_the_users(small, tmp_path, name):
    (tmp_path / name).write_text("mine: 1")
    with pytest.raises(CiteError, match=f"already holds {name}"):
        cite.train(None, *small, run_dir=tmp_path)
    assert snapshot(tmp_path) == {tmp_path / name: b"mine: 1"}


def test_a_folder_is_enough(shapes_root, tmp_path, capsys):
    root = shutil.copytree(shapes_root, tmp_path / "data")
    before = snapshot(root)
    main(["check", str(root), "--json", "--no-estimate"])
    output = capsys.readouterr()
    assert json.loads(output.out)["dataset"] == "flickr30k" and "format flickr30k" in output.err
    with pytest.raises(SystemExit, match="did not draw"):
        main(["check", str(root), "--out", str(root / "flickr30k-images/test0.jpg")])

    quick = ["recipe=demo", "trainer.max_epochs=1"]
    done = script("train.py", "dataset.root=data", *quick, cwd=tmp_path)
    assert "format flickr30k" in done.stderr and "40 phrases in 10 photos" in done.stdout
    refused = script("train.py", "dataset.root=data/flickr30k-images", cwd=tmp_path)
    assert refused.returncode == 1 and "no format" in refused.stderr
    with pytest.raises(CiteError, match="generates its own"):
        cite.train({"name": "shapes", "root": root}, run_dir=tmp_path / "run")
    assert snapshot(root) == before

    (root / "labels.csv").write_text("image,phrase,x0,y0,x1,y1\n")
    with pytest.raises(SystemExit, match="dataset=flickr30k or dataset=table"):
        main(["check", str(root)])


def test_help_needs_no_torch():
    code = (
        "import sys, cite.cli.main; cite.cli.main.build_parser(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_ground_a_photo(trained, shapes_root, tmp_path, capsys):
    photo = str(shutil.copy(shapes_root / "flickr30k-images/test0.jpg", tmp_path))
    model = ["--checkpoint", str(trained[1] / "model")]
    main(
        [
            "ground",
            photo,
            "red circle",
            "--json",
            "blue",
            *model,
            "--out",
            str(tmp_path / "out.png"),
        ]
    )
    rows = json.loads(capsys.readouterr().out)
    assert [row["phrase"] for row in rows] == ["red circle", "blue"] and len(rows[0]["box"]) == 4
    assert Image.open(tmp_path / "out.png").tobytes() != Image.open(photo).tobytes()
    for arguments, message in [
        ([photo, ""], "is empty"),
        ([photo, photo, "red"], "is a photo, and no phrase"),
        (["absent.jpg", "red"], "does not exist"),
        ([photo, "red", "--out", photo], "write over"),
        ([photo, "red", "--top", "0"], "at least 1"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["ground", *arguments, *model])


def test_ground_a_folder_past_a_broken_photo(trained, shapes_root, tmp_path, capsys):
    folder = tmp_path / "photos"
    (folder / "inner").mkdir(parents=True)
    arguments = [
        "ground",
        str(folder),
        "red",
        "--json",
        "--top",
        "2",
        "--checkpoint",
        str(trained[1]),
        "--out",
        str(tmp_path / "out"),
    ]
    with pytest.raises(SystemExit, match="holds no photos"):
        main(arguments)
    for name in ("a.JPG", "inner/a.JPG"):
        shutil.copy(shapes_root / "flickr30k-images/test0.jpg", folder / name)
    (folder / "broken.png").write_text("no")
    with pytest.raises(SystemExit, match="1 of the 3 photos"):
        main(arguments)
    output = capsys.readouterr()
    assert len(json.loads(output.out)) == 4 and "broken.png" in output.err
    assert len(list((tmp_path / "out").rglob("*.png"))) == 2


def test_check_finds_each_fault(shapes_root, tmp_path, capsys):
    root = shutil.copytree(shapes_root, tmp_path / "my data (1)")
    photos = root / "flickr30k-images"
    (photos / "train0.jpg").unlink()
    (photos / "train1.jpg").write_bytes((photos / "train1.jpg").read_bytes()[:1500])
    Image.new("RGB", (50, 90)).save(photos / "train2.jpg")
    shutil.copyfile(photos / "test0.jpg", photos / "train3.jpg")
    corners = "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>1</ymin><xmax>300</xmax><ymax>9</ymax></bndbox></object>"
    (root / "Annotations/train4.xml").write_text(
        f"<a><size><width>160</width><height>160</height></size>{corners.format(1, 100)}{corners.format(2, 200)}</a>"
    )

    main(["check", "flickr30k", str(root), "recipe=demo", "--json"])
    report = json.loads(capsys.readouterr().out)
    faults = (
        "missing_images",
        "unreadable_images",
        "size_mismatches",
        "clipped_boxes",
        "empty_boxes",
    )
    assert [report["splits"]["train"][fault] for fault in faults] == [1] * 5
    assert [report["splits"]["test"][key] for key in ("images", "phrases", *faults)] == [10, 40] + [
        0
    ] * 5
    assert report["shared_examples"] == [{"train": "train3", "test": "test0"}]
    assert report["cache"]["bytes"] > 0 and Image.open(report["sheet"]).width > 1000

    shutil.rmtree(photos)
    main(["check", "flickr30k", str(root), "--no-estimate"])
    text = capsys.readouterr().out
    assert "427,226" in text and "train: 40 missing images" in text


def test_check_does_not_pass_a_data_set_with_nothing_in_it(shapes_root, tmp_path, capsys):
    root = shutil.copytree(shapes_root, tmp_path / "data")
    for split in ("train", "val", "test"):
        (root / f"{split}.txt").write_text("")
    main(["check", str(root)])
    assert "train: no phrases" in (text := capsys.readouterr().out) and "No faults" not in text


@pytest.mark.parametrize(
    ("name", "message"),
    [("flickr30k-images/1.jpg", "a separate download"), ("test_features.h5", "commit aa4853f")],
)
def test_another_download_of_the_same_authors_is_told_apart(tmp_path, name, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    with pytest.raises(SystemExit, match=message):
        main(["check", str(tmp_path)])
