import io
import json
import shutil
from itertools import groupby

import numpy as np
import pytest
import timm
import torch
from PIL import ExifTags, Image

import cite
from cite.boxes import iou
from cite.features.detector import Detector


@pytest.fixture(params=["trained", "trained_reader"])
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
            assert hit.box == pytest.approx(row["box"], abs=0.02)
            assert (hit.score, hit.presence) == pytest.approx(
                (row["score"], row["presence"]), abs=1e-3
            )
            (hit,) = grounder.ground(encoded, row["phrase"], caption=row["caption"])
            assert hit.box == pytest.approx(row.get("box_with_caption", row["box"]), abs=0.02)


def test_on_val_a_box_is_right_as_often_as_its_score_says(
    folder, shapes_root, predictions, tmp_path
):
    metrics = cite.evaluate(
        folder, shapes_root, split="val", run_dir=tmp_path, detector_baseline=False
    )
    stated = np.mean([row["score"] for row in predictions(tmp_path)])
    assert stated == pytest.approx(metrics["accuracy"], abs=0.04)


def test_any_form_of_photo_or_phrase(folder, photo):
    grounder = cite.load(folder)
    wanted = boxes(grounder.ground(photo, ["the red circle"]))
    for same in (str(photo), Image.open(photo), np.asarray(Image.open(photo))):
        np.testing.assert_array_equal(boxes(grounder.ground(same, " The\tRED  circle\n")), wanted)


def test_phrases_in_one_call_are_independent(folder, photo, monkeypatch):
    monkeypatch.setattr("cite.grounding.prompts.PHRASES_AT_ONCE", 2)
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
    assert [hit.present for hit in hits] == [hit.presence >= grounder.threshold for hit in hits]


def test_a_list_of_photos_is_answered_as_each_alone(folder, photo, monkeypatch):
    monkeypatch.setattr("cite.grounding.grounder.MAX_PHOTOS", 2)
    grounder = cite.load(folder)
    photos = [photo, Image.open(photo.with_stem("test1")), grounder.encode(photo.with_stem("val0"))]
    own = [["red", "a blue square"], [], ["green"]]
    for given, each in ((["red", "blue"], [["red", "blue"]] * 3), (own, own)):
        for hits, *question in zip(
            grounder.ground(photos, given, top=2), photos, each, strict=True
        ):
            alone = grounder.ground(*question, top=2)
            assert hits.phrases == alone.phrases
            np.testing.assert_allclose(hits.boxes, alone.boxes, atol=0.02)
            np.testing.assert_allclose(hits.scores, alone.scores, atol=1e-3)
    assert grounder.ground([], "red") == []
    with pytest.raises(cite.CiteError, match="3 photos, but 2 lists"):
        grounder.ground(photos, own[:2])
    with pytest.raises(cite.CiteError, match=r"absent\.jpg"):
        grounder.ground([photo, "absent.jpg"], "red")
    with pytest.raises(cite.CiteError, match="must be text"):
        grounder.ground(photo, None)


def test_a_bare_detector_answers_with_its_own_logits(tiny_detectors, photo):
    folder = tiny_detectors["owlvit"]
    (hit,) = cite.load(folder, precision="float32").ground(photo, "red")
    detector = Detector(model=str(folder), precision="float32")
    regions = detector.encode_photo(Image.open(photo), "")
    logit, best = (regions.features @ detector.encode_phrases(["red"]).keys[0]).max(0)
    assert hit.box == pytest.approx(regions.boxes[best].tolist())
    assert (hit.score, hit.presence) == pytest.approx((logit.sigmoid().item(),) * 2, abs=2e-3)


def test_hits_convert_and_draw(trained, photo):
    grounder = cite.load(trained[1])
    hits = grounder.ground(photo, ["red", "blue"], top=2)
    detections = hits.to_supervision()
    np.testing.assert_array_equal(detections.xyxy, np.float32(boxes(hits)))
    assert detections.confidence.tolist() == [hit.score for hit in hits]
    assert detections.class_id.tolist() == [0, 0, 1, 1]
    assert detections["class_name"].tolist() == ["red", "red", "blue", "blue"]
    assert len(grounder.ground(photo, []).to_supervision()) == 0
    shown = Image.open(io.BytesIO(hits._repr_png_()))
    assert shown.size == (160, 160) and shown.tobytes() != Image.open(photo).tobytes()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_a_picture_has_no_exif_and_replaces_only_a_picture(trained, photo, tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] = "N"
    Image.open(photo).resize((200, 100)).save(own := tmp_path / f"own{suffix}", exif=exif)
    hits, before = cite.load(trained[1]).ground(own, "red"), own.read_bytes()
    assert not hits.draw().info  # which is what the demo page saves
    for _ in range(2):
        hits.save(tmp_path / f"out{suffix}")
    with Image.open(tmp_path / f"out{suffix}") as picture:
        assert picture.size == (100, 200) and not picture.getexif()
    with pytest.raises(cite.CiteError, match="did not draw"):
        hits.save(own)
    assert own.read_bytes() == before


@pytest.mark.parametrize("folder", ["trained", "trained_ranker"], indirect=True)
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


def test_an_encoded_photo_belongs_to_its_grounder(trained, trained_reader, photo):
    with pytest.raises(cite.CiteError, match="another grounder"):
        cite.load(trained[1]).ground(cite.load(trained_reader[1]).encode(photo), "red")


def test_a_hub_id_is_downloaded(trained, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "cite.grounding.loading.download",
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
        (edit_config(lambda c: c["features"].pop("text")), "text: Field required"),
        (edit_config(lambda c: c["assignment"].update(name="os.system")), "is not one of"),
        (edit_config(lambda c: c["network"].update(_target_="os.system")), "not permitted"),
    ],
)
def test_a_damaged_model_is_explained(trained, tmp_path, damage, message):
    folder = shutil.copytree(trained[1] / "model", tmp_path / "model")
    damage(folder)
    with pytest.raises(cite.CiteError, match=message):
        cite.load(folder)
