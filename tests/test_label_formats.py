"""Folders as labelling tools and other projects export them."""

import json
import os
from collections import defaultdict

import numpy as np
import pytest
import torch
from formats import photo, read
from hypothesis import given, settings
from hypothesis import strategies as st

from cite.datasets import DATASETS, recognise
from cite.errors import CiteError
from cite.pipeline.cache import Cache
from cite.pipeline.index import open_index
from cite.pipeline.photos import box_faults

BOX = (10, 20, 50, 60)  # in a photo of 100 x 80
ROW = "1 0.3 0.5 0.4 0.5\n"
NAMES = "names: [dog, cat]\n"
TF_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
CAT = {"cat": [BOX]}


def write(root, files, windows=False):
    """None is a photo; a dict or a list is JSON."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            photo(path)
        else:
            text = content if isinstance(content, str) else json.dumps(content)
            path.write_text(text, *(("utf-8-sig", None, "\r\n") if windows else ("utf-8",)))
    return root


def load(root, files, **options):
    """The data set, and by photo its split and its phrases' boxes."""
    dataset, samples = read(recognise(write(root, files)), root, **options)
    return dataset, {
        dataset.photo_path(s).relative_to(root).as_posix(): (
            split,
            {p.text: list(p.targets) for p in s.phrases},
        )
        for split, s in samples
    }


def voc(*objects, size=(100, 80), filename="old.jpg"):
    objects = objects or [("cat", (11, 21, 50, 60), "")]
    items = "".join(
        f"<object><name>{name}</name>{more}\n<bndbox><xmin>{b[0]}</xmin><ymin>{b[1]}</ymin><xmax>{b[2]}</xmax><ymax>{b[3]}</ymax></bndbox></object>\n"
        for name, b, more in objects
    )
    return f"<annotation><filename>{filename}</filename><path>C:\\old.jpg</path><size><width>{size[0]}</width><height>{size[1]}</height></size>\n{items}</annotation>"


def coco(*names, image=None, annotation=None, categories=({"id": 1, "name": "cat"},)):
    return {
        "images": [
            {"id": n, "file_name": name, "width": 100, "height": 80} | (image or {})
            for n, name in enumerate(names)
        ],
        "annotations": [
            {"id": n, "image_id": n, "category_id": 1, "bbox": [10, 20, 40, 40]}
            | (annotation or {})
            for n in range(len(names))
        ],
        "categories": categories,
    }


def odvg(name, **task):
    task = task or {"detection": {"instances": [{"bbox": BOX, "label": 0, "category": "cat"}]}}
    return json.dumps({"filename": name, "height": 80, "width": 100, **task}) + "\n"


def quoted(value):
    return '"' + json.dumps(value).replace('"', '""') + '"'


STUDIO_BOX = {
    "x": 10,
    "y": 25,
    "width": 40,
    "height": 50,
    "rectanglelabels": ["cat"],
    "original_width": 100,
    "original_height": 80,
}
VIA_BOX = {"name": "rect", "x": 10, "y": 20, "width": 40, "height": 40}
CSV_ROW = "a.png,100,80,cat,10,20,50,60\n"
# fmt: off
# Each has one cat in each photo: the format, the photos by split ("" if none is given), the files.
EXPORTS = {
    "Roboflow YOLO": ("yolo", {"train": "train/images/a.png", "val": "valid/images/a.png", "test": "test/images/a.png"}, {"data.yaml": "train: ../train/images\nval: ../valid/images\n" + NAMES, "README.roboflow.txt": "Hello", **{f"{s}/labels/a.txt": ROW for s in ("train", "valid", "test")}}),
    "Ultralytics": ("yolo", {"train": "images/one/a.png", "val": "images/two/a.png"}, {"pets.yaml": "path: /home/me/pets\ntrain: [images/one]\nval: D:\\pets\\images\\two\ntest:\nnames:\n  1: cat\n  0: dog", "labels/one/a.txt": ROW, "labels/two/a.txt": ROW, "runs/plot.png": None}),
    "val repeats train": ("yolo", {"": "images/a.png"}, {"data.yaml": "train: images\nval: images\ntest: ../test/images\n" + NAMES, "labels/a.txt": ROW}),
    "CVAT YOLO": ("yolo", {"train": "obj_train_data/a.png", "val": "obj_valid_data/a.png"}, {"obj.names": "dog\ncat\n", "train.txt": "data/obj_train_data/a.png\n", "valid.txt": "data/obj_valid_data/a.png\n", "obj_train_data/a.txt": ROW, "obj_valid_data/a.txt": ROW}),
    "YOLO lists": ("yolo", {"train": "images/a.png", "val": "images/b.png"}, {"data.yaml": "train: one.txt\nval: two.txt\n" + NAMES, "one.txt": "./images/a.png", "two.txt": "/content/images/b.png", "labels/a.txt": ROW, "labels/b.txt": ROW}),
    "labelImg YOLO": ("yolo", {"": "a.PNG"}, {"classes.txt": "dog\ncat", "a.txt": ROW}),
    "labelImg YOLO apart": ("yolo", {"": "shots/a.png"}, {"labels/classes.txt": "dog\ncat", "labels/a.txt": ROW}),
    "Label Studio YOLO": ("yolo", {"": "images/a.png"}, {"classes.txt": "dog\ncat", "notes.json": {"categories": [], "info": {}}, "labels/a.txt": ROW}),
    "VOC": ("voc", {"train": "JPEGImages/a.png", "val": "JPEGImages/b.png"}, {"Annotations/a.xml": voc(), "Annotations/b.xml": voc(), "SegmentationClass/a.png": None, "ImageSets/Main/train.txt": "a\n", "ImageSets/Main/trainval.txt": "a\nb\n", "ImageSets/Main/cat_val.txt": "a -1\n"}),
    "labelImg VOC": ("voc", {"": "a.png"}, {"a.xml": voc(), "classes.txt": "dog", "unlabelled.png": None}),
    "VOC with sorted photos": ("voc", {"train": "images/train/a.png", "val": "images/val/b.png"}, {"annotations/a.xml": voc(), "annotations/b.xml": voc()}),
    "renamed XML": ("voc", {"": "a.png"}, {"1.xml": voc(filename="a.png")}),
    "Roboflow VOC": ("voc", {"train": "train/a.png", "val": "valid/a.png"}, {"train/a.xml": voc(), "valid/a.xml": voc()}),
    "CVAT COCO": ("coco", {"": "images/default/a.png"}, {"annotations/instances_default.json": coco("a.png")}),
    "Label Studio COCO": ("coco", {"": "images/a.png"}, {"result.json": coco("../../media/upload/1/a.png")}),
    "ODVG": ("odvg", {"train": "train/a.png", "val": "val/a.png"}, {"train.jsonl": odvg("a.png"), "pets_val_od.json": odvg("a.png")}),
    "TensorFlow CSV": ("table", {"": "images/a.png"}, {"labels.csv": TF_HEADER + CSV_ROW}),
    "Roboflow CSV": ("table", {"train": "train/a.png", "val": "valid/a.png"}, {"train/_annotations.csv": TF_HEADER + "\n" + CSV_ROW, "valid/_annotations.csv": TF_HEADER + CSV_ROW}),
    "a CSV a split": ("table", {"train": "images/train.png", "val": "images/val.png", "test": "images/test.png"}, {f"{s}.csv": f"image,xmin,ymin,xmax,ymax,label\n{s}.png,10,20,50,60,cat" for s in ("train", "val", "test")}),
    "makesense CSV": ("table", {"": "a.png"}, {"labels.csv": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ncat,10,20,40,40,a.png,100,80"}),
    "RetinaNet CSV": ("table", {"": "a.png"}, {"labels.csv": "a.png,10,20,50,60,cat\n", "classes.csv": "cat,0\n"}),
    "Label Studio CSV": ("table", {"": "images/a.png"}, {"project.csv": f"annotation_id,id,image,label\n1,1,/data/upload/1/a.png,{quoted([STUDIO_BOX])}\n"}),
    "VIA CSV": ("table", {"": "a.png"}, {"via.csv": f"filename,region_id,region_shape_attributes,region_attributes\na.png,0,{quoted(VIA_BOX)},{quoted({'kind': 'cat'})}\n"}),
}
# fmt: on


@pytest.mark.parametrize("export", EXPORTS)
def test_exports_are_recognised_and_read_also_as_windows_saves_them(tmp_path, export):
    name, photos, files = EXPORTS[export]
    dataset, found = load(tmp_path, files | dict.fromkeys(photos.values()))
    assert dataset.name == name
    assert found == {path: (split or "train", CAT) for split, path in photos.items()}
    clean = list(dataset.read())
    assert all(s.exhaustive and not s.phrases[0].merged for _, s in clean)
    assert read(name, write(tmp_path, files, windows=True))[1] == clean


def test_look_alikes_are_not_claimed(tmp_path):
    files = {"a.png": None, "a.txt": "2 cats on a mat", "kinds.csv": "filename,class\na.png,cat"}
    files |= {"cvat.xml": "<annotations/>", "scores_test.json": [{"images": []}], "net_val.pth": ""}
    with pytest.raises(CiteError, match="no format"):
        load(tmp_path, files)


def yolo(root, rows, description=NAMES, **options):
    files = {"data.yaml": description, "images/a.png": None, "labels/a.txt": rows}
    dataset, found = load(root, files, **options)
    return dataset, found["images/a.png"][1]


@pytest.mark.parametrize(
    ("row", "more"),
    [
        ("1 .1 .25 .5 .5 .3 .75", ""),  # a polygon
        ("1 .3 .25 .5 .5 .3 .75 .1 .5", ""),  # an oriented box
        ("1.0\t3e-1 0,5 .4 .5 0.93\n\n" + ROW, ""),  # with a confidence, and repeated
        ("1 .3 .5 .4 .5 .9 .9 2 .8 .8 2", "kpt_shape: [2, 3]"),
    ],
)
def test_each_kind_of_yolo_row_gives_its_box(tmp_path, row, more):
    assert yolo(tmp_path, row, NAMES + more)[1] == CAT


def test_yolo_names_stay_text_and_no_yaml_runs_code(tmp_path):
    trap = f"download: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']\n"
    dataset, found = yolo(tmp_path, ROW, trap + "names: [no, 007, red_ball]")
    assert (dataset.class_names(), found) == (["no", "007", "red_ball"], {"007": [BOX]})
    assert not (tmp_path / "ran").exists()
    assert recognise(tmp_path / "data.yaml") == "yolo"
    assert read("yolo", tmp_path / "data.yaml")[1] == list(dataset.read())


def test_yolo_backgrounds_orphans_and_turned_photos(tmp_path):
    photo(tmp_path / "images/a.jpg", (80, 100), orientation=6)
    files = {"labels/a.txt": ROW, "labels/b.txt": "", "labels/gone.txt": ROW}
    dataset, found = load(tmp_path, files | {"images/b.png": None, "images/more/c.png": None})
    assert [value for _, value in found.values()] == [{"1": [BOX]}, {}, {}]
    assert dataset.take_notes()["label files without a photo, left out"] == 1
    photo(tmp_path / "images/a.png")
    with pytest.raises(CiteError, match=r"a\.txt could label images/a\.jpg or images/a\.png"):
        read("yolo", tmp_path)


@pytest.mark.parametrize("export", ["CVAT YOLO", "Roboflow YOLO", "VOC", "Roboflow VOC"])
def test_photos_may_lie_elsewhere(tmp_path, export):
    name, photos, files = EXPORTS[export]
    root = write(tmp_path / "labels", {k: v for k, v in files.items() if v is not None})
    elsewhere = write(tmp_path / "photos", dict.fromkeys(photos.values()))
    dataset, samples = read(name, root, images=elsewhere)
    assert {split: (dataset.photo_path(s), s.phrases[0].boxes) for split, s in samples} == {
        split: (elsewhere / path, [BOX]) for split, path in photos.items()
    }


def test_a_yaml_may_point_outside_its_folder(tmp_path):
    write(tmp_path, {"pets/images/a.png": None, "pets/labels/a.txt": ROW})
    root = write(tmp_path / "conf", {"data.yaml": "path: ../pets\ntrain: images\n" + NAMES})
    dataset, ((_, sample),) = read("yolo", root / "data.yaml")
    assert (dataset.photo_path(sample), sample.phrases[0].boxes) == (
        tmp_path / "pets/images/a.png",
        [BOX],
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": ROW + "\n1 .3 .5 .4"}, r"a\.txt, line 3: .* has 4 values"),
        ({"a.txt": "1 .3 .5 .4 nan"}, "line 1: 'nan' is not a number"),
        ({"a.txt": "1 30 40 40 40"}, "line 1: 30 is not a fraction"),
        ({"a.txt": "2 .3 .5 .4 .5"}, "line 1: class 2 has no name"),
        ({"a.txt": "-1 .3 .5 .4 .5"}, "line 1: a row starts with its class's number"),
        ({"a.txt": "1 .3 .5 -.4 .5"}, "line 1: the box has a negative"),
        ({"a.txt": ROW, "data.yaml": "nc: 2\nnames: [a]]"}, r"data\.yaml, line 2: not valid YAML"),
        ({"a.txt": ROW, "data.yaml": "names: cat"}, "must be a list"),
        ({"a.xml": voc()[:-5]}, r"a\.xml, line 4: not valid XML"),
        ({"a.xml": voc().replace(">21<", ">x<")}, r"a\.xml, line 3: 'x' is not a number"),
        ({"a.xml": voc().replace("ymin", "top")}, "line 3: the box has no <ymin>"),
        ({"a.xml": voc().replace(">11<", ">90<")}, "line 3: the box ends before"),
        ({"a.xml": voc().replace("cat", "")}, "line 2: the object has no <name>"),
        ({"a.xml": voc(), "ImageSets/Main/val.txt": "a\nb"}, r"val\.txt, line 2: b has neither"),
        ({"a.jsonl": odvg("a.png") + "{"}, r"a\.jsonl, line 2: not valid JSON"),
        ({"a.jsonl": odvg("a.png") + odvg("a.png").replace("50", "5")}, "line 2: .*not the corners"),
        ({"a.csv": TF_HEADER + "a.png,100,80,,10,20,50,60"}, r"a\.csv, line 2: the class is empty"),
        ({"a.csv": TF_HEADER + "a.png,,,cat,.1,.2,.5,.6\nb.png,,,cat,.1,.2,.5,.6\n" + CSV_ROW}, "line 4: this box is in pixels"),
        ({"train.csv": TF_HEADER + CSV_ROW, "val.csv": TF_HEADER + CSV_ROW}, r"val\.csv, line 2: .* of .*train\.csv"),
        ({"a.csv": TF_HEADER, "b.csv": TF_HEADER}, "several tables"),
        ({"val.json": coco("a.png", annotation={"category_id": 9})}, "image 0: .*category 9 is not listed"),
    ],
)  # fmt: skip
def test_a_malformed_label_names_its_file_and_line(tmp_path, files, message):
    with pytest.raises(CiteError, match=message):
        load(tmp_path, {"a.png": None, "classes.txt": "dog\ncat"} | files)


@settings(max_examples=25)
@given(
    st.lists(
        st.sampled_from(["0", "1", ".5", "0.25", "-1", "inf", "9", "x", "1e400", "\n"]), max_size=9
    )
)
def test_any_yolo_text_gives_boxes_or_a_line(tmp_path_factory, words):
    root = write(tmp_path_factory.mktemp("yolo"), {"a.png": None, "a.txt": ROW + " ".join(words)})
    try:
        ((_, sample),) = read("yolo", root)[1]
    except CiteError as error:
        assert "a.txt, line " in str(error)
    else:
        assert all(
            b[0] <= b[2] <= 225 and b[1] <= b[3] <= 180 for p in sample.phrases for b in p.boxes
        )


@settings(max_examples=25)
@given(
    st.integers(13, len(voc())),
    st.integers(0, 9),
    st.sampled_from(["", "<", "-", "9", "&", "<a/>"]),
)
def test_any_damage_to_an_xml_gives_boxes_or_a_line(tmp_path_factory, start, length, text):
    xml = voc()[:start] + text + voc()[start + length :]
    try:
        ((_, sample),) = read(
            "voc", write(tmp_path_factory.mktemp("voc"), {"a.png": None, "a.xml": xml})
        )[1]
    except CiteError as error:
        assert "a.xml, line " in str(error)
    else:
        assert all(b[0] <= b[2] and b[1] <= b[3] for p in sample.phrases for b in p.boxes)


def test_voc_difficult_objects_and_parts(tmp_path):
    hand = "<part><name>paw</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"
    xml = voc(("cat", (11, 21, 50, 60), hand), ("dog", (0, 0, 9, 9), "<difficult>1</difficult>"))
    labelmap = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ndog:9,9,9::\ncat:1,2,3::\n"
    dataset, found = load(tmp_path, {"a.png": None, "a.xml": xml, "labelmap.txt": labelmap})
    assert found == {"a.png": ("train", CAT)}
    assert next(dataset.read())[1].ignored == [("dog", (0, 0, 9, 9))]
    assert dataset.class_names() == ["dog", "cat"]


@pytest.mark.parametrize(
    ("stated", "far", "size"),
    [
        ((0, 0), 50, (100, 80)),
        (("", "x"), 50, (100, 80)),
        ((640, 480), 50, (100, 80)),
        ((200, 160), 190, (200, 160)),
    ],
)
def test_a_voc_size_is_believed_only_if_the_boxes_need_it(tmp_path, stated, far, size):
    write(tmp_path, {"a.png": None, "a.xml": voc(("cat", (11, 21, far, 60), ""), size=stated)})
    assert read("voc", tmp_path)[1][0][1].size == size


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "1 .3 .5 0 .5"},
        {"a.xml": voc(("cat", (11, 21, 11, 21), ""))},
        {"a.csv": "image,phrase,x0,y0,x1,y1\na.png,cat,10,20,10,60"},
    ],
)
def test_a_box_without_area_is_counted(tmp_path, files):
    dataset, _ = load(tmp_path, {"a.png": None} | files)
    assert [kind for kind, _ in box_faults(next(dataset.read())[1], (100, 80))] == ["empty_boxes"]


@pytest.mark.parametrize("name", ["yolo", "voc", "coco", "odvg", "table"])
def test_augmented_copies_stay_in_one_split(tmp_path, name):
    photos = [f"p{n // 3}_jpg.rf.{n}.png" for n in range(24)]
    files = {
        "yolo": {p.removesuffix("png") + "txt": ROW for p in photos},
        "voc": {p.removesuffix("png") + "xml": voc() for p in photos},
        "coco": {"_annotations.coco.json": coco(*photos)},
        "odvg": {"all.jsonl": "".join(map(odvg, photos))},
        "table": {"all.csv": TF_HEADER + "".join(CSV_ROW.replace("a.png", p) for p in photos)},
    }[name]
    splits = defaultdict(set)
    for path, (split, _) in load(tmp_path, files | dict.fromkeys(photos))[1].items():
        splits[path.partition(".rf.")[0]].add(split)
    assert {frozenset(found) for found in splits.values()} == {
        frozenset([s]) for s in ("train", "val", "test")
    }


@pytest.mark.parametrize("count", [1, 2, 3])
def test_each_split_gets_a_photo_with_objects_while_there_are_enough(tmp_path, count):
    rows = [f"{n}.png,,," + ("cat,10,20,50,60" if n < count else ",,,,") for n in range(30)]
    _, found = load(tmp_path, {"all.csv": TF_HEADER + "\n".join(rows)})
    assert len(found) == 30
    assert {split for split, boxes in found.values() if boxes} == set(
        ("train", "val", "test")[:count]
    )


@pytest.mark.parametrize(("name", "suffix", "label"), [("yolo", "txt", ROW), ("voc", "xml", voc())])
def test_the_index_follows_the_label_files(tmp_path, name, suffix, label):
    def phrases():
        index = open_index(DATASETS.build({"name": name, "root": tmp_path}), Cache())
        return sorted(
            (split, p.text)
            for split, found in index.splits.items()
            for s in found
            for p in s.phrases
        )

    first, second = f"val/a.{suffix}", f"val/b.{suffix}"
    write(tmp_path, {"val/a.png": None, "val/b.png": None, "classes.txt": "dog\ncat", first: label})
    assert phrases() == [("val", "cat")]
    write(tmp_path, {second: label})
    assert phrases() == [("val", "cat")] * 2
    write(tmp_path, {second: label.replace("cat", "dog").replace("1 0.3", "0 .3")})
    assert phrases() == [("val", "cat"), ("val", "dog")]
    (tmp_path / first).unlink()
    assert phrases() == [("val", "dog")]
    (tmp_path / "val").rename(tmp_path / "test")
    assert phrases() == [("test", "dog")]


def test_odvg_mixes_detection_and_grounding(tmp_path):
    regions = [
        {"bbox": [BOX, [60, 20, 90, 60]], "phrase": ["two cats", "they"]},
        {"bbox": BOX, "phrase": "a bowl"},
        {"bbox": [0, 0, 5, 5], "phrase": "a bowl"},
    ]
    lines = odvg("a.png") + odvg("b.png", grounding={"caption": "Two cats", "regions": regions})
    dataset, found = load(
        tmp_path, {"val.jsonl": lines, "label_map.json": {"1": "dog", "0": "cat"}}
    )
    both = [(10, 20, 90, 60)]
    assert found == {
        "a.png": ("val", CAT),
        "b.png": ("val", {"two cats": both, "they": both, "a bowl": [BOX, (0, 0, 5, 5)]}),
    }
    assert [sample.exhaustive for _, sample in dataset.read()] == [True, False]
    assert dataset.class_names() == ["cat", "dog"]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("unc_val", ("a.png", "1.pth", [10, 20, 40, 40], "left cat", [])),
        ("gref_umd_val", ("a.png", "1.pth", [np.float64(10), 20, 40, 40], "left cat", [])),
        ("referit_val", ("a.png", "1.pth", BOX, "left cat", [])),
        ("flickr_val", ("a.png", np.array(BOX), "left cat")),
    ],
)
def test_transvg_lists(tmp_path, name, row):
    torch.save([row], tmp_path / f"{name}.pth", _use_new_zipfile_serialization=name == "unc_val")
    assert load(tmp_path, {"images/a.png": None})[1] == {
        "images/a.png": ("val", {"left cat": [BOX]})
    }


def test_transvg_test_splits_and_lists_that_would_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for split in ("testA", "testB"):
        torch.save([("a.png", "", BOX, split, [])], tmp_path / f"unc_{split}.pth")
    for chosen, texts in ((None, ["testA", "testB"]), (["testB"], ["testB"])):
        ((split, sample),) = read("transvg", tmp_path, test_splits=chosen)[1]
        assert (split, [p.text for p in sample.phrases]) == ("test", texts)
    torch.save([Trap()], tmp_path / "unc_val.pth")
    with pytest.raises(CiteError, match="only plain data"):
        read("transvg", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("source", "phrase"), [("refcoco+", "the left cat"), ("flickr", "cat")])
def test_a_referring_expression_is_the_whole_caption(tmp_path, source, phrase):
    image = {"caption": "the left cat", "dataset_name": source}
    file = coco("a.png", image=image, annotation={"tokens_positive": [[9, 12]]})
    dataset, found = load(tmp_path, {"val.json": file})
    assert (found, dataset.class_names()) == ({"a.png": ("val", {phrase: [BOX]})}, [])


@pytest.mark.parametrize(
    ("above", "names"), [("pets", ["cat", "big_dog"]), ("", ["pets", "cat", "big_dog"])]
)
def test_coco_classes_leave_out_roboflows_project(tmp_path, above, names):
    kinds = [
        {"id": 10, "name": "big_dog"},
        {"id": 0, "name": "pets", "supercategory": "none"},
        {"id": 1, "name": "cat", "supercategory": above},
    ]
    write(tmp_path, {"train/_annotations.coco.json": coco("a.png", categories=kinds)})
    assert DATASETS.build({"name": "coco", "root": tmp_path}).class_names() == names


def test_coco_with_text_ids_no_size_and_fractions(tmp_path):
    annotation = {"category_id": "1", "bbox": [0.1, 0.25, 0.4, 0.5]}
    files = {"a.png": None, "val.json": coco("a.png", image={"width": 0}, annotation=annotation)}
    with pytest.raises(CiteError, match=r"annotation 0: .*dataset\.units=fractions"):
        load(tmp_path, files)
    assert load(tmp_path, {}, units="fractions")[1] == {"a.png": ("val", CAT)}


def test_coco_photos_of_one_name_in_two_folders(tmp_path):
    photo(tmp_path / "images/day1/a.png")
    photo(tmp_path / "images/day2/a.png", colour="red")
    with pytest.raises(CiteError, match=r"a\.png could be .*day1.* or .*day2"):
        load(tmp_path, {"val.json": coco("a.png")})
    (tmp_path / "val.json").rename(tmp_path / "day2_val.json")
    assert list(load(tmp_path, {})[1]) == ["images/day2/a.png"]


def test_naming_one_coco_file_keeps_the_other_splits(tmp_path):
    files = {f"{name}.json": coco(f"{name[0]}.png") for name in ("train/a", "train/b", "valid/a")}
    with pytest.raises(CiteError, match=r"dataset\.train=FILE"):
        load(tmp_path, files)
    assert load(tmp_path, {}, train="train/b.json")[1] == {
        "t.png": ("train", CAT),
        "v.png": ("val", CAT),
    }
