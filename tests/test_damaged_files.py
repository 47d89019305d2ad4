"""Every reader gives sound samples or names the file, whatever has happened to that file."""

import json
import math
import re

import h5py
import numpy as np
import pytest
import torch
from formats import WRITERS, contents, dump, photo, read, xywh
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cite.datasets import DATASETS, recognise
from cite.datasets.checks import checked_samples
from cite.datasets.pickles import load_plain_pickle
from cite.errors import CiteError
from cite.export.labels import FORMATS, Labelled, write_labels
from cite.features import PROPOSERS
from cite.images import SUFFIXES
from cite.matching import benchmarks
from cite.pipeline.cache import Cache
from cite.pipeline.index import open_index
from cite.pipeline.photos import box_faults

TOKEN = re.compile(rb'"[^"\n]*"|-?\d+(?:\.\d+)?|[A-Za-z_]+')
ODD = [
    *b'NaN nan Infinity -inf 1e999 1e300 -7 0 0.5 null true x [] {} [[1]] , ; < \\ " \xff \0'.split(),
    *(b'""', b'" "', b'"\\u0000"', b'"\\ud800"', b'"../x"', b'"7"', b"", b"\n", "²".encode()),
    *(b"9" * 400, b"9" * 5000, b"[" * 5000, b'"' + b"a" * 5000 + b'"'),
]


def flickr30k(source, samples, root):
    source.root.copy(root)


def odvg(source, samples, root):
    (source.root / "flickr30k-images").copy(root.mkdir() or root / "images")
    lines = []
    for _, sample in samples:
        regions = [{"phrase": p.text, "bbox": p.targets[0]} for p in sample.phrases]
        instances = [{"category": p.text, "bbox": p.targets[0]} for p in sample.phrases]
        task = (
            {"grounding": {"regions": regions}}
            if lines
            else {"detection": {"instances": instances}}
        )
        lines.append(json.dumps({"filename": sample.file, "width": 128, "height": 128} | task))
    (root / "labels.jsonl").write_text("\n".join(lines))


def json_table(source, samples, root):
    (source.root / "flickr30k-images").copy(root.mkdir() or root / "images")
    rows = [
        {"image": sample.file, "phrase": phrase.text, "box_xyxy": phrase.targets[0]}
        for _, sample in samples
        for phrase in sample.phrases
    ]
    (root / "labels.jsonl").write_text("\n".join(map(json.dumps, rows)))


def transvg(source, samples, root):
    (source.root / "flickr30k-images").copy(root.mkdir() or root / "images")
    for name in ("train", "val"):
        own = (sample for split, sample in samples if split == name)
        rows = [(s.file, "", xywh(p.targets[0]), p.text, []) for s in own for p in s.phrases]
        torch.save(rows, root / f"unc_{name}.pth", _use_new_zipfile_serialization=name == "val")


def labels_as(format):
    def write(source, samples, root):
        labelled = [
            Labelled(s.file, s.size, [0, 1], [p.targets[0] for p in s.phrases[:2]], [1, 1])
            for _, s in samples
        ]
        write_labels(root, format, ["cat", "dog"], source.root / "flickr30k-images", labelled)

    return pytest.param(write, id=format)


@pytest.fixture(
    scope="module",
    params=[flickr30k, *WRITERS, odvg, json_table, transvg, *map(labels_as, FORMATS)],
)
def folder(request, tmp_path_factory):
    """The root, its format, its label files and its contents."""
    home = tmp_path_factory.mktemp("damaged")
    shapes = DATASETS.build({"name": "shapes", "root": home, "train": 2, "val": 1, "test": 1})
    root = home / "data"
    request.param(*read("flickr30k", shapes.entities.root), root)
    files = [path for path in root.rglob("*") if path.is_file() and path.suffix not in SUFFIXES]
    name = recognise(root)
    return root, name, sorted(files), contents(*read(name, root))


@st.composite
def damaged(draw, data):
    at = draw(st.integers(0, len(data) - 1))
    match draw(st.sampled_from(["token"] * 4 + ["cut", "byte", "gap", "twice", "utf-16"])):
        case "token":
            start, end = draw(st.sampled_from([found.span() for found in TOKEN.finditer(data)]))
            return data[:start] + draw(st.sampled_from(ODD)) + data[end:]
        case "cut":
            return data[:at]
        case "byte":
            return data[:at] + draw(st.binary(min_size=1, max_size=1)) + data[at + 1 :]
        case "gap":
            return data[:at] + data[at + draw(st.integers(1, 9)) :]
        case "twice":
            return data + data[at:]
    return data.decode("latin-1").encode("utf-16")


def assert_sound_or_named(root, name, clean):
    try:
        assert recognise(root)
    except CiteError as error:
        assert str(root) in str(error)
    try:
        dataset = DATASETS.build({"name": name, "root": root})
        list(dataset.sources())
        samples, _ = list(checked_samples(dataset)), dataset.class_names()
    except CiteError as error:
        assert str(root) in str(error)
        return
    known, changed = {box for *_, box in clean}, set()
    for _, sample in samples:
        dataset.photo_path(sample).is_file()
        assert sample.size is None or 0 < min(sample.size) <= max(sample.size) < 1e6
        for phrase in sample.phrases:
            assert " ".join([phrase.text, phrase.caption, *phrase.categories]).encode()
            for x0, y0, x1, y1 in phrase.targets:
                assert math.isfinite(x0 + y0 + x1 + y1)
                assert (x0 < x1 and y0 < y1) or "empty_boxes" in dict(box_faults(sample, None))
                if (x0, y0, x1, y1) not in known:
                    changed.add(sample.id)
    assert len(changed) <= 1  # the harm stays with the record that was hit


@settings(max_examples=25)
@given(data=st.data())
def test_a_damaged_file_is_read_soundly_or_named(folder, data):
    root, name, files, clean = folder
    path = data.draw(st.sampled_from(files))
    whole = path.read_bytes()
    path.write_bytes(data.draw(damaged(whole)))
    try:
        assert_sound_or_named(root, name, clean)
    finally:
        path.write_bytes(whole)


def test_files_as_windows_saves_them_read_the_same(folder):
    root, name, files, clean = folder
    saved = root.copy(root.with_name("windows"))
    for path in (
        saved / p.relative_to(root) for p in files if p.suffix not in (".p", ".pth", ".mat")
    ):
        path.write_text(path.read_text("utf-8-sig").rstrip() + "\n\n", "utf-8-sig", newline="\r\n")
    assert recognise(saved) == name and contents(*read(name, saved)) == clean


def test_all_the_faulty_photos_are_named_together(tmp_path):
    rows = ["a.jpg,cat,0,0,9,1e300", "b.jpg,dog,0,0,9,9", "c.jpg,dog,-1e9,0,9,9"]
    (tmp_path / "boxes.csv").write_text("\n".join(["image,phrase,x0,y0,x1,y1", *rows]))
    with pytest.raises(CiteError, match=r"(?s)boxes\.csv, photo 'a\.jpg'.*photo 'c\.jpg'"):
        open_index(DATASETS.build({"name": "table", "root": tmp_path}), Cache())


def test_a_mistyped_corner_does_not_make_the_photos_size_the_boxs(tmp_path):
    (tmp_path / "a.csv").write_text(
        "image,width,height,class,xmin,ymin,xmax,ymx\na.jpg,99,99,cat,1,2,3,4"
    )
    with pytest.raises(CiteError, match="no column ymax"):
        read("table", tmp_path)


def test_one_wrong_byte_in_a_pickle_allocates_nothing(tmp_path):
    (tmp_path / "refs.p").write_bytes(b"\x80\x02]r\x00\x00\x00\x01.")  # place 2 ** 24 of the memo
    with pytest.raises(CiteError, match="damaged"):
        load_plain_pickle(tmp_path / "refs.p")


def test_fractions_are_noticed_in_any_format(tmp_path):
    photo(tmp_path / "a.jpg")
    regions = [{"phrase": "cat", "bbox": [0.1, 0.2, 0.5, 0.9]}]
    dump(tmp_path / "a.jsonl", {"filename": "a.jpg", "grounding": {"regions": regions}})
    with pytest.raises(CiteError, match=r"a\.jsonl.*in fractions"):
        open_index(DATASETS.build({"name": "odvg", "root": tmp_path}), Cache())


def propose(folder):
    proposer = PROPOSERS.build({"name": "files", "folder": folder})
    boxes = proposer.propose(Image.new("RGB", (99, 99)), "a").boxes
    assert len(boxes) and boxes.min() >= 0 and boxes.max() <= 99


CHOICE = 'a dog sits,"dog,sit,mat",1,2,verb,True,False,False,x,y\n'
CHOICES = f"sentence,pos_triplet,pos_image_id,neg_image_id,neg_value,subj_neg,verb_neg,obj_neg,pos_url,neg_url\n{CHOICE * 2}"
CAPTIONS = '{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "a dog"}]}'
OTHER_FILES = {
    "a.txt": ("1.0e+00 2 30 40 0.5\n5 6 70 80 0.1\n", propose),
    "ComVG.csv": (CHOICES, lambda root: benchmarks.read_comvg(root, None)),
    "svo_probes.csv": (CHOICES, lambda root: benchmarks.read_svo(root, None)),
    "captions_val.json": (CAPTIONS, lambda root: benchmarks.read_coco(root, None, None)),
}


@pytest.mark.parametrize("name", OTHER_FILES)
@given(data=st.data())
def test_so_are_proposals_and_benchmarks(tmp_path_factory, name, data):
    (text, reader), root = OTHER_FILES[name], tmp_path_factory.mktemp("other")
    (root / name).write_text(text)
    reader(root)
    (root / name).write_bytes(data.draw(damaged(text.encode())))
    try:
        reader(root)
    except CiteError as error:
        assert name in str(error)


@settings(max_examples=8)
@given(share=st.floats(0, 0.99))
def test_a_cut_off_feature_file_is_named(tmp_path_factory, share):
    path = (root := tmp_path_factory.mktemp("hdf5")) / "val_imfeats.h5"
    with h5py.File(path, "w") as file:
        file["pairs"], file["1_a_1"] = np.array([["1"], ["a"], ["1"]], "S"), np.ones(5)
    assert read("hdf5", root)[1]
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(CiteError, match=path.name):
        read("hdf5", root)
