import json
import shutil
from itertools import groupby

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import cite
from cite.boxes import iou


@pytest.fixture(params=["trained", "trained_ranker"])
def folder(request):
    return request.getfixturevalue(request.param)[1]


@pytest.fixture
def photo(shapes_root):
    return shapes_root / "flickr30k-images/test0.jpg"


def boxes(hits):
    return np.array([hit.box for hit in hits])


def test_ground_gives_the_evaluations_boxes_and_scores(folder, photo, predictions):
    grounder = cite.load(folder / "model")
    for image, rows in groupby(predictions(folder), lambda row: row["image"]):
        encoded = grounder.encode(photo.with_stem(image))
        for row in rows:
            (hit,) = grounder.ground(encoded, row["phrase"])
            assert (*hit.box, hit.score) == pytest.approx((*row["box"], row["score"]), abs=0.02)
            (hit,) = grounder.ground(encoded, row["phrase"], caption=row["caption"])
            assert hit.box == pytest.approx(row.get("box_with_caption", row["box"]), abs=0.02)


def test_any_form_of_photo_or_phrase(folder, photo):
    grounder = cite.load(folder)
    wanted = boxes(grounder.ground(photo, ["the red circle"]))
    for same in (str(photo), Image.open(photo), np.asarray(Image.open(photo))):
        np.testing.assert_array_equal(boxes(grounder.ground(same, " The\tRED  circle\n")), wanted)


def test_phrases_in_one_call_are_independent(folder, photo, monkeypatch):
    monkeypatch.setattr("cite.grounding.grounder.PHRASES_AT_ONCE", 2)
    grounder, phrases = cite.load(folder), ["a blue square", "red", "green triangle at the left"]
    alone = [hit for phrase in phrases for hit in grounder.ground(photo, phrase)]
    np.testing.assert_allclose(boxes(grounder.ground(photo, phrases)), boxes(alone), atol=0.02)
    assert grounder.ground(photo, []) == []


def test_top_boxes_are_distinct_and_in_order(folder, photo):
    grounder = cite.load(folder)
    hits = grounder.ground(photo, "the red circle", top=3)
    assert len(hits) == 3 and hits[0] == grounder.ground(photo, "the red circle")[0]
    assert hits[0].score >= hits[1].score >= hits[2].score
    found = torch.tensor(boxes(hits))
    assert iou(found, found).triu(1).max() <= 0.5
    assert [hit.present for hit in hits] == [hit.score >= grounder.threshold for hit in hits]


def test_a_long_phrase_is_read_from_its_start(folder, photo):
    grounder, start = cite.load(folder), "red circle " * 40
    first, second = grounder.ground(photo, [start + "blue", start + "green square"])
    assert (*first.box, first.score) == pytest.approx((*second.box, second.score), abs=1e-3)


@pytest.mark.parametrize(
    ("phrases", "message"),
    [
        ([" \u200b"], "Phrase 1 is empty"),
        (["a", 3], "Phrase 2 must be text"),
        ("x" * 10_001, "10,000"),
        ("\udcff", "Unicode"),
    ],
    ids=range(4),
)
def test_bad_phrases(trained, photo, phrases, message):
    with pytest.raises(cite.CiteError, match=message):
        cite.load(trained[1]).ground(photo, phrases)


def test_an_encoded_photo_belongs_to_its_grounder(trained, trained_ranker, photo):
    with pytest.raises(cite.CiteError, match="another grounder"):
        cite.load(trained[1]).ground(cite.load(trained_ranker[1]).encode(photo), "red")


def test_a_hub_id_is_downloaded(trained, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "cite.grounding.grounder.download",
        lambda name, *_: {"owner/name": trained[1] / "model"}[name],
    )
    assert cite.load("owner/name").model.config == cite.load(trained[1]).model.config
    (tmp_path / "runs").mkdir()
    with pytest.raises(cite.CiteError, match="does not exist"):
        cite.load("runs/typo")


def test_a_model_folder_needs_nothing_else(run, small, photo, tmp_path):
    weights, cache = tmp_path / "own.pth", tmp_path / "cache"
    torch.save(timm.create_model("test_resnet").state_dict(), weights)
    regions = [
        "regions=timm",
        "regions.model=test_resnet",
        f"regions.weights={weights}",
        "regions.side=64",
    ]
    _, folder = run(*small, *regions, f"cache_dir={cache}")
    assert (folder / "model/text.safetensors").samefile(
        next(cache.glob("text/*/state.safetensors"))
    )
    wanted = cite.load(folder).ground(photo, "red circle")
    shutil.rmtree(cache)
    weights.unlink()
    assert (
        cite.load(shutil.move(folder / "model", tmp_path / "moved")).ground(photo, "red circle")
        == wanted
    )


def edit_config(change):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        change(config)
        (folder / "config.json").write_text(json.dumps(config))

    return edit


def edit_bytes(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            edit_bytes("weights.safetensors", lambda data: data[:-100]),
            "weights.safetensors is missing or damaged",
        ),
        (edit_bytes("weights.safetensors", lambda data: data[:-4] + b"oops"), "checksum"),
        (edit_bytes("config.json", lambda data: data[:50]), "config.json is damaged"),
        (lambda folder: (folder / "text.safetensors").unlink(), "text.safetensors is missing"),
        (lambda folder: (folder / "config.json").unlink(), "not a saved model"),
        (edit_config(lambda c: c.update(format_version=99)), "Upgrade CITE"),
        (edit_config(lambda c: c["network"].update(K=3)), "does not fit"),
        (edit_config(lambda c: c["encoders"].pop("text")), "encoders"),
        (edit_config(lambda c: c["assignment"].update(name="os.system")), "is not one of"),
        (edit_config(lambda c: c["network"].update(_target_="os.system")), "not permitted"),
    ],
)
def test_a_damaged_model_is_explained(trained, tmp_path, damage, message):
    folder = shutil.copytree(trained[1] / "model", tmp_path / "model")
    damage(folder)
    with pytest.raises(cite.CiteError, match=message):
        cite.load(folder)
