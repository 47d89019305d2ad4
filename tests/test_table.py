import csv
import io
import json
from statistics import median

import pytest
from formats import read, table
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from reference import boxes

from cite.errors import CiteError

HEADER = "image,phrase,x0,y0,x1,y1,split\n"
CLEAN = HEADER + 'sub/é.jpg,"a café, open",1.5,2,30,40,test\nsub/é.jpg,a dog,,,,,test\n'
WANTED = [("test", "sub/é.jpg", [("a café, open", [(1.5, 2, 30, 40)]), ("a dog", [])])]


def parse(folder, text, name="boxes.csv", encoding="utf-8", settings=None):
    (folder / name).write_text(text, encoding, newline="")
    _, samples = read("table", folder / name, **(settings or {}))
    return [(split, s.file, [(p.text, list(p.targets)) for p in s.phrases]) for split, s in samples]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "My labels,,,\n\n" + CLEAN.replace("\nsub", "\n,,,,,,\n\nsub"),
        CLEAN.replace("sub/é", ".\\sub\\e\u0301"),
        "sep=;\nImage;Phrase;X0;Y0;X1;Y1;Split;\nsub/é.jpg;a café, open;1,5;2;30,0;40;Test;\nsub/é.jpg;a dog;;;;;TEST;\n",
        ' File Name , Text, X Min (px), y_min, XMAX, ymax, split\nsub/é.jpg , "a  café, open", 1.5, 2, 30, 40, test\nsub/é.jpg, a dog, NA, NA, NA, NA, test',
        "photo\tphrase\tx\ty\twidth\theight\tsplit\nsub/é.jpg\ta café, open\t1.5\t2\t28.5\t38\ttest\nsub/é.jpg\ta dog\t\t\t\t\ttest\n",
        'image,phrase,split,cx,cy,w,h\nsub/é.jpg,"a café, open",test,15.75,21,28.5,38\nsub/é.jpg,a dog,test\n',
        'image,phrase,split,box_xyxy\nsub/é.jpg,"a café, open",test,"[1.5, 2, 30, 40]"\nsub/é.jpg,a dog,test,\n',
        'filename,width,height,label,xmin,ymin,xmax,ymax,split\nsub/é.jpg,99,99,"a café, open",1.5,2,30,40,test\nsub/é.jpg,99,99,a dog,,,,,test\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert parse(tmp_path, text) == WANTED


def test_json_lines_and_other_encodings(tmp_path):
    rows = [
        {
            "image": "sub/é.jpg",
            "phrase": "a café, open",
            "bbox": [1.5, 2, 28.5, 38],
            "split": "test",
        },
        {"image": "sub/é.jpg", "phrase": "a dog", "split": "test"},
    ]
    text = "\r\n".join(map(json.dumps, rows))
    assert parse(tmp_path, text, "boxes.jsonl", settings={"box_format": "xywh"}) == WANTED
    with pytest.raises(CiteError, match="line 1: the box column's name does not say"):
        parse(tmp_path, text, "boxes.jsonl")
    with pytest.raises(CiteError, match=r"line 2: the text is not UTF-8.*dataset\.encoding"):
        parse(tmp_path, CLEAN, encoding="cp1252")
    assert parse(tmp_path, CLEAN, encoding="cp1252", settings={"encoding": "cp1252"}) == WANTED


@given(
    st.text("ab é,;\"'=|", min_size=1, max_size=12).filter(str.strip),
    boxes(),
    st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, phrase, box, delimiter):
    box, text = tuple(2 * value for value in box), io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [HEADER.strip().split(","), ["a.jpg", phrase, *box, "test"]]
    )
    assert parse(tmp_path_factory.mktemp("table"), text.getvalue()) == [
        ("test", "a.jpg", [(" ".join(phrase.split()), [box])])
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.jpg,cat,1,2,30,,test", "line 2: a box needs four numbers"),
        ("\na.jpg,cat,1,2,thirty,40,test", "line 3: 'thirty' is not a number"),
        ("a.jpg,cat,50,2,30,40,test", "line 2: read as xyxy.*ends before it starts"),
        ('a.jpg,cat,1,2,"1,234",40,test', "could mean 1234 or a fraction"),
        ("a.jpg,a cat, black,1,2,30,40,test", "line 2: 8 cells under 7 headings"),
        ('a.jpg,"a cat,1,2,30,40,test\nb.jpg,dog,1,2,30,40,test', "line 2: a quotation mark"),
        ("a.jpg,,1,2,30,40,test", "line 2: the phrase is empty"),
        ("a.jpg,cat,1,2,30,40,exam", "line 2: the split must be"),
        ("a.jpg,cat,1,2,30,40,test\na.jpg,dog,1,2,30,40,train", "line 3: .* on line 2"),
        ("a.jpg,cat,1,2,30,40,test\na.jpg,Cat,,,,,test", "line 3: this row and line 2 disagree"),
        ("a.jpg,cat,0.1,0.2,0.5,0.9,test", "dataset.units=fractions"),
        ("", "has no rows"),
    ],
)
def test_faults_name_the_line_and_the_cause(tmp_path, rows, message):
    with pytest.raises(CiteError, match=message):
        parse(tmp_path, HEADER + rows)


def test_with_semicolons_a_comma_is_decimal_and_a_point_may_group(tmp_path):
    header = HEADER.replace(",", ";")
    assert parse(tmp_path, header + "a.jpg;cat;1,125;2;30;40;test")[0][2][0][1] == [
        (1.125, 2, 30, 40)
    ]
    with pytest.raises(CiteError, match="could mean 1125"):
        parse(tmp_path, header + "a.jpg;cat;1.125;2;3000;40;test")


def test_two_sets_of_box_columns_are_not_guessed_between(tmp_path):
    with pytest.raises(CiteError, match="the box could be"):
        parse(tmp_path, "image,phrase,x,y,cx,cy,w,h\na.jpg,cat,1,1,5,5,8,8")


def test_instances_are_separate_unless_merged(tmp_path):
    text = HEADER + "a.jpg,cat,0,0,5,5,test\na.jpg,CAT ,10,10,15,15,test\n"
    assert parse(tmp_path, text)[0][2] == [("cat", [(0, 0, 5, 5), (10, 10, 15, 15)])]
    assert parse(tmp_path, text, settings={"merge": True})[0][2] == [("cat", [(0, 0, 15, 15)])]


def test_fractions_and_paths_from_another_computer(tmp_path):
    (tmp_path / "images").mkdir()
    Image.new("RGB", (200, 100)).save(tmp_path / "images/A.JPG")
    text = HEADER + "C:\\Users\\me\\a.jpg,cat,0.1,0.2,0.5,1,test\n"
    assert parse(tmp_path, text, settings={"units": "fractions"})[0][2] == [
        ("cat", [(20, 20, 100, 100)])
    ]
    with pytest.raises(CiteError, match="lead to the same file"):
        parse(
            tmp_path,
            text + "D:\\other\\a.jpg,cat,0.1,0.2,0.5,1,test\n",
            settings={"units": "fractions"},
        )


def test_without_a_split_column_groups_stay_together(tmp_path):
    text = "image,phrase,x0,y0,x1,y1,group\n" + "".join(
        f"{n}.jpg,cat,0,0,5,5,g{n // 3}\n" for n in range(60)
    )
    splits = [split for split, _, _ in parse(tmp_path, text)]
    assert splits[::3] == splits[1::3] == splits[2::3]
    assert set(splits) == {"train", "val", "test"} and splits.count("train") > 36
    assert splits != [split for split, _, _ in parse(tmp_path, text, settings={"seed": 1})]


@pytest.mark.parametrize("recipe", ["paper", "detector"])
def test_absent_phrases_are_right_when_scored_under_the_threshold(
    shapes_root, tmp_path, run, on_detector, predictions, recipe
):
    source, samples = read("flickr30k", shapes_root)
    table(source, samples, tmp_path)
    with (tmp_path / "boxes.csv").open("a") as file:
        file.writelines(f"{sample.file},a purple cow,,,,,{split},\n" for split, sample in samples)
    settings = on_detector if recipe == "detector" else ["recipe=demo"]
    metrics, folder = run(
        "dataset=table",
        f"dataset.root={tmp_path}",
        *settings,
        "trainer.max_epochs=8",
        "optim.batch_size=32",
    )
    absent = [row for row in predictions(folder) if row["target"] is None]
    assert metrics["phrases"] == 50 and len(absent) == 10
    assert [row["correct"] for row in absent] == [
        row["presence"] < metrics["absence"]["threshold"] for row in absent
    ]
    present = [row["presence"] for row in predictions(folder) if row["target"]]
    assert median(row["presence"] for row in absent) < median(present)
    assert metrics["accuracy"] == sum(row["correct"] for row in predictions(folder)) / 50


def samples_of(folder, text, name="boxes.csv", **settings):
    (folder / name).write_text(text)
    return [sample for _, sample in read("table", folder / name, **settings)[1]]


@pytest.mark.parametrize(
    ("column", "more", "settings", "exhaustive"),
    [
        ("class", "", {}, True),
        ("label", "", {}, True),
        ("phrase", "", {}, False),
        ("label", "a.jpg,dog,,,,", {}, False),
        ("label", "", {"exhaustive": False}, False),
        ("phrase", "a.jpg,dog,,,,", {"exhaustive": True}, True),
        ("Art", "", {"columns": {"class": "art"}}, True),
        ("Art", "", {"columns": {"phrase": "art"}}, False),
    ],
)
def test_only_tables_of_classes_list_every_object(tmp_path, column, more, settings, exhaustive):
    text = f"image,{column},x0,y0,x1,y1\na.jpg,cat,1,2,30,40\n{more}"
    (sample,) = samples_of(tmp_path, text, **settings)
    assert sample.exhaustive == exhaustive
    assert [p.text for p in sample.phrases] == ["cat", "dog"][: 2 if more and not exhaustive else 1]


def test_a_note_is_not_the_phrase_and_a_list_is_several(tmp_path):
    text = "image,label,description,x0,y0,x1,y1\na.jpg,cat,check this,1,2,30,40"
    assert [p.text for p in samples_of(tmp_path, text)[0].phrases] == ["cat"]
    row = {"image": "a.jpg", "phrase": ["a dog", "the puppy"], "box_xyxy": [1, 2, 30, 40]}
    as_csv = HEADER + f'a.jpg,"{row["phrase"]}",1,2,30,40,train'
    wanted = [("train", "a.jpg", [(text, [(1, 2, 30, 40)]) for text in row["phrase"]])]
    assert parse(tmp_path, json.dumps(row), "boxes.jsonl") == parse(tmp_path, as_csv) == wanted


@pytest.mark.parametrize(
    ("stated", "size"), [("40,30", (40, 30)), ("80,60", None), ("20,10", None), ("0,0", None)]
)
def test_boxes_refer_to_a_stated_size_that_is_not_the_photos_or_their_own(tmp_path, stated, size):
    Image.new("RGB", (80, 60)).save(tmp_path / "a.png")
    text = f"image,phrase,width,height,x0,y0,x1,y1\na.png,cat,{stated},5,5,25,15"
    assert samples_of(tmp_path, text)[0].size == size


def test_one_name_in_several_folders_is_several_photos(tmp_path):
    rows = "".join(f"{folder}/photo.jpg,cat,0,0,5,5\n" for folder in "abc")
    found = parse(tmp_path, "image,phrase,x0,y0,x1,y1\n" + rows)
    assert {split for split, _, _ in found} == {"train", "val", "test"}


def test_a_file_that_is_no_table_of_labels_says_why(tmp_path):
    with pytest.raises(CiteError, match=r"no phrase column among \[image, Art, x0\].*columns="):
        parse(tmp_path, "My labels\nimage;Art;x0\na.jpg;cat;1")
    with pytest.raises(CiteError, match="is a workbook"):
        parse(tmp_path, "PK", "boxes.xlsx")
