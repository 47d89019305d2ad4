import json
import os
import pickle
import shutil

import pytest
from formats import WRITERS, contents, dump, read, referit_metadata, referit_refs, visual_genome
from hypothesis import given
from hypothesis import strategies as st

from cite.datasets.splitting import hold_out
from cite.errors import CiteError

XML = """<annotation><size><width>100</width><height>80</height></size>
<object><name>1</name><bndbox><xmin>1</xmin><ymin>2</ymin><xmax>10</xmax><ymax>20</ymax></bndbox></object>
<object><name>1</name><name>2</name><bndbox><xmin>31</xmin><ymin>6</ymin><xmax>50</xmax><ymax>40</ymax></bndbox></object>
<object><name>3</name><nobndbox>0</nobndbox><scene>1</scene></object>
</annotation>"""
SENTENCES = """[/EN#1/people Two men] with [/EN#2/other/clothing a café hat] in [/EN#3/scene a park] .
[/EN#0/notvisual It] shows [/EN#1/people men] .
"""


def flickr(root, xml=XML, sentences=SENTENCES, listed="7\n", **how):
    for name, text in {
        "Annotations/7.xml": xml,
        "Sentences/7.txt": sentences,
        "test.txt": listed,
    }.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text, **{"encoding": "utf-8"} | how)
    return read("flickr30k", root)[1]


def test_flickr_merges_boxes_and_keeps_categories(tmp_path):
    ((split, sample),) = flickr(tmp_path)
    assert (split, sample.id, sample.size) == ("test", "7", (100, 80))
    assert [(p.text, p.targets, p.categories) for p in sample.phrases] == [
        ("Two men", [(0, 1, 50, 40)], ["people"]),
        ("a café hat", [(30, 5, 50, 40)], ["other", "clothing"]),
        ("men", [(0, 1, 50, 40)], ["people"]),
    ]
    assert sample.phrases[0].caption == "Two men with a café hat in a park ."


def test_flickr_saved_on_windows(tmp_path):
    assert flickr(tmp_path, listed="7.jpg\n\n", encoding="utf-8-sig", newline="\r\n") == flickr(
        tmp_path
    )


@given(st.lists(st.text("abé.,'-/#", min_size=1, max_size=6), min_size=1, max_size=4))
def test_flickr_phrases_survive_any_words(tmp_path_factory, words):
    text = " ".join(words)
    ((_, sample),) = flickr(
        tmp_path_factory.mktemp("flickr"), sentences=f"See [/EN#2/other {text}] now"
    )
    assert [(p.text, p.caption) for p in sample.phrases] == [(text, f"See {text} now")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"xml": XML[:-20]}, r"7\.xml is not well-formed"),
        ({"xml": XML.replace(">31<", ">x<")}, r"7\.xml, object 2: <xmin> must be a number"),
        ({"xml": XML.replace(">31<", ">99<")}, "object 2: the box ends before"),
        ({"sentences": SENTENCES.replace("people men]", "people men")}, r"7\.txt, line 2"),
        ({"listed": "7\n7\n"}, "line 2: 7 is already on line 1"),
        ({"listed": "8\n"}, r"8\.xml"),
        ({"encoding": "cp1252"}, "line 1: the text is not UTF-8"),
    ],
)
def test_malformed_flickr_annotations(tmp_path, change, message):
    with pytest.raises(CiteError, match=message):
        flickr(tmp_path, **change)


@pytest.mark.parametrize("write", WRITERS)
def test_each_format_yields_the_same_samples_and_trains(
    write, shapes_root, tmp_path, run, on_detector
):
    source = read("flickr30k", shapes_root)
    name = write(*source, tmp_path)
    assert contents(*read(name, tmp_path)) == contents(*source)
    for recipe in (["recipe=demo", "trainer.max_epochs=1"], on_detector):
        metrics, _ = run(f"dataset={name}", f"dataset.root={tmp_path}", *recipe)
        assert (metrics["phrases"], metrics["train_phrases"]) == (40, 160)

    for path in [*tmp_path.glob("*.json"), *tmp_path.glob("*list.txt")]:
        text = (
            json.dumps(json.loads(path.read_text()), indent=1)
            if path.suffix == ".json"
            else path.read_text()
        )
        path.write_text(text, "utf-8-sig", newline="\r\n")
    assert contents(*read(name, tmp_path)) == contents(*source)


@pytest.mark.parametrize(
    "name",
    [
        "flickr30k",
        "referit",
        "visual_genome",
        "coco",
        "table",
        "hdf5",
        "yolo",
        "voc",
        "odvg",
        "transvg",
    ],
)
def test_a_wrong_root_names_the_layout(tmp_path, name):
    with pytest.raises(CiteError, match=r"has no .* Set dataset\.root to a folder with"):
        read(name, tmp_path)


def test_a_refs_pickle_cannot_run_code(shapes_root, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    referit_refs(*read("flickr30k", shapes_root), tmp_path)
    (tmp_path / "refs(berkeley).p").write_bytes(pickle.dumps([Trap()]))
    with pytest.raises(CiteError, match="only plain data"):
        read("referit", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_refcoco_test_splits_in_a_python_2_pickle(tmp_path):
    image = {"id": 9, "file_name": "COCO_9.jpg", "width": 50, "height": 40}
    dump(
        tmp_path / "instances.json",
        {"images": [image], "annotations": [{"id": 5, "bbox": [1, 2, 3, 4]}]},
    )
    ref = b"(dS'split'\nS'%s'\nsS'image_id'\nI9\nsS'ann_id'\nI5\nsS'sentences'\n(l(dS'sent'\nS'caf\\xc3\\xa9'\nsasa"
    (tmp_path / "refs(unc).p").write_bytes(b"(l" + ref % b"testA" + ref % b"testB" + b".")
    assert len(read("referit", tmp_path)[1][0][1].phrases) == 2
    dataset, ((_, sample),) = read("referit", tmp_path, test_splits=["testA"])
    assert [(p.text, p.boxes) for p in sample.phrases] == [("café", [(1, 2, 4, 6)])]
    assert sum(dataset.take_notes().values()) == 1 and not dataset.published_counts()


def test_referits_known_broken_photos_do_not_stop_a_run(shapes_root, tmp_path, run):
    source, samples = read("flickr30k", shapes_root)
    referit_metadata(source, samples, tmp_path)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text().replace("test3", "19579"))
    (tmp_path / "images/19579.jpg").write_bytes(b"")
    metrics, _ = run(
        "dataset=referit", f"dataset.root={tmp_path}", "recipe=demo", "trainer.max_epochs=1"
    )
    assert (metrics["phrases"], metrics["unreadable_images"]) == (40, ["19579"])


def test_visual_genome_counts_what_it_leaves_out_and_trains_on_a_fraction(
    shapes_root, tmp_path, run
):
    visual_genome(*read("flickr30k", shapes_root), tmp_path)
    path = tmp_path / "densecap_splits.json"
    path.write_text(path.read_text().replace('"test3"', '"elsewhere"'))
    settings = [
        "dataset=visual_genome",
        f"dataset.root={tmp_path}",
        "recipe=demo",
        "trainer.max_epochs=1",
    ]
    metrics, _ = run(*settings, "dataset.train_fraction=0.25")
    assert metrics["train_images"] == 10
    assert metrics["annotation_notes"]["photos outside every split"] == 1
    with pytest.raises(CiteError, match="have none"):
        run(*settings, "assign=coarse")
    shutil.copyfile(path, tmp_path / "image_data.json")
    (tmp_path / "region_descriptions.json").write_text('[{"id": 1, "regions": [{"x": 1}]}]')
    with pytest.raises(CiteError, match="entry 1: 'phrase' is missing"):
        read("visual_genome", tmp_path)


def coco(root, image, annotations, **settings):
    numbered = [
        {"id": n, "image_id": 1, "category_id": 3} | item for n, item in enumerate(annotations)
    ]
    image = {"id": 1, "file_name": "a.jpg", "width": 99, "height": 99} | image
    kinds = [{"id": 3, "name": "traffic_light", "supercategory": "outdoor"}]
    dump(root / "val.json", {"images": [image], "annotations": numbered, "categories": kinds})
    return [(p.text, p.targets) for p in read("coco", root, **settings)[1][0][1].phrases]


def test_plain_coco_objects_are_separate_answers(tmp_path):
    objects = [{"bbox": [0, 0, 5, 5]}, {"bbox": [10, 10, 5, 5]}]
    assert coco(tmp_path, {}, objects) == [("traffic light", [(0, 0, 5, 5), (10, 10, 15, 15)])]
    assert coco(tmp_path, {}, objects, merge=True) == [("traffic light", [(0, 0, 15, 15)])]
    with pytest.raises(CiteError, match="not listed: 2"):
        coco(tmp_path, {}, [{"bbox": [0, 0, 5, 5], "image_id": 2}])


def test_coco_character_spans(tmp_path):
    image = {"caption": "two men wave as they go"}
    objects = [
        {"bbox": [0, 0, 5, 5], "tokens_positive": [[0, 3], [4, 7], [16, 20]]},
        {"bbox": [10, 10, 5, 5], "tokens_positive": [[0, 7]]},
    ]
    assert coco(tmp_path, image, objects) == [
        ("two men", [(0, 0, 15, 15)]),
        ("they", [(0, 0, 5, 5)]),
    ]
    with pytest.raises(CiteError, match=r"image 1.*span"):
        coco(tmp_path, image, [{"bbox": [0, 0, 5, 5], "tokens_positive": [[0, 99]]}])


@given(st.sets(st.text(max_size=4), min_size=3, max_size=40), st.integers(0, 9))
def test_a_seeded_split_ignores_order_and_fills_every_split(groups, seed):
    shares = {"test": 0.1, "val": 0.1}
    splits = hold_out(sorted(groups), shares, seed)
    assert splits == hold_out(sorted(groups, reverse=True) * 2, shares, seed)
    assert splits.keys() == groups and set(splits.values()) == {"train", "val", "test"}


@given(st.integers(3, 300), st.integers(1, 50), st.integers(0, 9))
def test_added_photos_never_move_a_trained_on_photo_into_test(count, added, seed):
    before, after = (
        hold_out(map(str, range(n)), {"test": 0.1, "val": 0.1}, seed)
        for n in (count, count + added)
    )
    assert not [group for group in before if (before[group], after[group]) == ("train", "test")]
    assert abs(list(after.values()).count("test") - 0.1 * len(after)) < 2 + 1.2 * len(after) ** 0.5
