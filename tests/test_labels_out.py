import csv
import json
import tracemalloc

import pytest
import yaml
from formats import photo, read
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cite.datasets import recognise
from cite.errors import CiteError
from cite.export.labels import FORMATS, Labelled, check_labels_folder, write_labels

SIZE = (64, 48)
BOX = (1.25, 2.0, 30.5, 40.0)
each_format = pytest.mark.parametrize("format", FORMATS)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(4):
        photo(folder / f"{number}.png", SIZE)
    return folder


def one(name, classes=(0,), boxes=(BOX,)):
    return Labelled(name, SIZE, classes, boxes, [0.5] * len(boxes))


def objects(sample):
    assert sample.exhaustive
    return {p.text: [tuple(round(v, 3) for v in box) for box in p.boxes] for p in sample.phrases}


def read_back(folder):
    dataset, samples = read(recognise(folder), folder)
    return dataset, {dataset.photo_path(sample): objects(sample) for _, sample in samples}


def spans(side):
    ends = st.tuples(st.integers(0, side * 100), st.integers(0, side * 100)).map(sorted)
    return ends.filter(lambda e: e[1] - e[0] > 100).map(lambda e: (e[0] / 100, e[1] / 100))


some_boxes = st.tuples(*map(spans, SIZE)).map(lambda s: (s[0][0], s[1][0], s[0][1], s[1][1]))
some_names = st.text("ab_é猫 ,;:#<&\"'=-@[]{}0", min_size=1, max_size=6).map(str.split).filter(bool)


@each_format
@settings(max_examples=12)
@given(
    names=st.lists(some_names.map(" ".join), min_size=2, max_size=2, unique=True),
    found=st.lists(
        st.dictionaries(some_boxes, st.integers(0, 1), max_size=3), min_size=1, max_size=4
    ),
)
def test_labels_read_back_the_same(tmp_path_factory, photos, format, names, found):
    folder = tmp_path_factory.mktemp("out")
    labelled = (one(f"{n}.png", list(f.values()), list(f)) for n, f in enumerate(found))
    write_labels(folder, format, names, photos, labelled)
    dataset, back = read_back(folder)
    assert dataset.class_names() == names
    assert {path.name: value for path, value in back.items()} == {
        f"{n}.png": {names[k]: [box for box in f if f[box] == k] for k in f.values()}
        for n, f in enumerate(found)
    }


@each_format
def test_every_photo_keeps_its_own_boxes_whatever_its_name(tmp_path, format):
    names = ["a.jpg", "a.png", "a.png.png", "A.png", "day 2/a.jpg", "images/a.jpg", "labels/a.jpg"]
    names += ["test/a.jpg", "classes.png", "=1+1.png", " b .png", ".c.png", "d\n\\é<&>,{}.png"]
    labelled, wanted = [], {}
    for number, name in enumerate(names):
        path = photo(tmp_path / "photos" / name, SIZE, (number * 18, 0, 0))
        labelled.append(one(name, boxes=[(number, 2, 30, 40)]))
        wanted[path.read_bytes()] = {"no": [(number, 2, 30, 40)]}
    write_labels(tmp_path / "out", format, ["no", "unused"], tmp_path / "photos", labelled)
    dataset, back = read_back(tmp_path / "out")
    assert {path.read_bytes(): value for path, value in back.items()} == wanted
    assert dataset.class_names() == ["no", "unused"]
    assert {"train", "val"} <= {split for split, _ in dataset.read()}


@each_format
def test_boxes_are_of_the_upright_photo_and_clipped_to_it(tmp_path, format):
    photo(tmp_path / "photos/a.jpg", SIZE[::-1], orientation=6)
    labelled = [one("a.jpg", [0, 0], [(-3, 2, 70, 40), (80, 2, 90, 40)])]
    write_labels(tmp_path / "out", format, ["cat"], tmp_path / "photos", labelled)
    assert list(read_back(tmp_path / "out")[1].values()) == [{"cat": [(0, 2, 64, 40)]}]


@each_format
def test_an_edit_of_the_folder_leaves_the_originals(tmp_path, photos, format):
    before = (photos / "0.png").read_bytes()
    write_labels(tmp_path / "out", format, ["cat"], photos, [one("0.png")])
    (copy,) = tmp_path.rglob("0.png")
    Image.new("RGB", (2, 2)).save(copy)
    assert (photos / "0.png").read_bytes() == before


def test_the_files_are_as_other_tools_expect(tmp_path, photos):
    for format in FORMATS:
        labelled = [one("0.png", [1], [(16, 12, 48, 24)]), one("1.png", [], [])]
        write_labels(tmp_path / format, format, ["no", "=1+1"], photos, labelled)
    coco = json.loads((tmp_path / "coco/annotations/instances_default.json").read_text())
    assert [
        (a["image_id"], a["category_id"], a["bbox"], a["area"]) for a in coco["annotations"]
    ] == [(1, 2, [16, 12, 32, 12], 384)]
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())["names"] == {
        0: "no",
        1: "=1+1",
    }
    row = (tmp_path / "yolo/labels/train/0.txt").read_text().split()
    assert list(map(float, row)) == [1, 0.5, 0.375, 0.5, 0.25]
    xml = "".join((tmp_path / "voc/Annotations/0.xml").read_text().split())
    assert "<xmin>17</xmin><ymin>13</ymin><xmax>48</xmax><ymax>24</ymax>" in xml
    assert list(csv.reader((tmp_path / "csv/_annotations.csv").read_text().splitlines()))[1:] == [
        ["0.png", "64", "48", "'=1+1", "16", "12", "48", "24", "0.5"],
        ["1.png", "64", "48", "", "", "", "", "", ""],
    ]


@each_format
def test_an_interrupted_run_leaves_nothing(tmp_path, photos, format):
    def interrupted():
        yield one("0.png")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_labels(tmp_path / "out", format, ["cat"], photos, interrupted())
    assert not list(tmp_path.iterdir())


def test_coco_is_streamed_although_it_is_one_file(tmp_path, photos):
    held = []

    def labelled():
        for number in range(4):
            yield one(f"{number}.png", [0] * 200, [BOX] * 200)
            held.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        write_labels(tmp_path / "out", "coco", ["cat"], photos, labelled())
    finally:
        tracemalloc.stop()
    assert held[3] - held[1] < 30_000  # 400 annotations would take 200,000 bytes


def test_a_users_files_are_never_replaced_or_joined(tmp_path, photos):
    (tmp_path / "mine.txt").write_text("mine")
    check_labels_folder(tmp_path / "new/out", photos)
    check_labels_folder(photos / "out", photos / "0.png")
    for folder, message in {
        tmp_path: "not empty",
        tmp_path / "mine.txt": "not empty",
        tmp_path / "mine.txt/out": "is not a folder",
        photos / "out": "lies inside",
    }.items():
        with pytest.raises(CiteError, match=message):
            check_labels_folder(folder, photos)
    with pytest.raises(CiteError, match="never overwrites"):
        write_labels(tmp_path, "csv", ["cat"], photos, [one("0.png")])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("format", "names", "name", "message"),
    [
        ("xlsx", ["cat"], "0.png", "coco, yolo, voc, csv"),
        ("voc", ["cat", "Cat "], "0.png", "are one class"),
        ("voc", ["c\x01t"], "0.png", "cannot be a class's name"),
        ("voc", ["cat"], "../0.png", "inside the photos' folder"),
        ("voc", ["cat"], "gone.png", r"gone\.png"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, photos, format, names, name, message):
    with pytest.raises(CiteError, match=message):
        write_labels(tmp_path / "out", format, names, photos, [one(name)])
    assert not list(tmp_path.iterdir())
