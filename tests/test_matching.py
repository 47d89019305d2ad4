import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch.nn import functional as F

import cite
from cite.cli.main import main
from cite.errors import CiteError
from cite.grounding.detectors import load_finder
from cite.matching import default
from cite.matching.encoders import load_encoder
from cite.matching.matcher import METHODS, Query
from cite.matching.views import cropped, masked, render
from cite.pipeline.cache import Cache
from cite.pipeline.lazy_photo import LazyPhoto
from cite.runtime import Runtime

CPU = torch.device("cpu")
CAPTION = "A man is holding a sign"
BOXES = {"a man": (10, 20, 70, 100), "a sign": (90, 0, 150, 40)}


class Fixed:
    def prepare(self, phrases):
        pass

    def find(self, photo, prompts):
        return [
            [
                cite.Hit(
                    p, BOXES.get(p, (0, 0, 9, 9)), 0.001, 0.5 if p in BOXES else 0.01, p in BOXES
                )
                for p in prompt
            ]
            for prompt in prompts
        ]


@pytest.fixture
def photo(shapes_root):
    return shapes_root / "flickr30k-images/test0.jpg"


@pytest.fixture
def matcher(tiny_siglip, tiny_detectors):
    return cite.Matcher(tiny_siglip, tiny_detectors["owlvit"], precision="float32")


@pytest.fixture(scope="module")
def plain(tiny_siglip):
    """One picture or text at a time, straight from transformers."""
    model = transformers.AutoModel.from_pretrained(tiny_siglip).requires_grad_(False)
    processor = transformers.AutoImageProcessor.from_pretrained(tiny_siglip)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_siglip)

    def embed(item):
        if isinstance(item, str):
            ids = tokenizer(
                item, padding="max_length", max_length=64, return_tensors="pt"
            ).input_ids
            return model.get_text_features(ids).pooler_output[0]
        return model.get_image_features(**processor(item, return_tensors="pt")).pooler_output[0]

    return embed


def cos(first, second):
    return F.cosine_similarity(first, second, dim=0)


def blacked_out(photo, *boxes):
    pixels = np.array(Image.open(photo))
    kept = np.zeros_like(pixels)
    for x0, y0, x1, y1 in boxes:
        kept[y0:y1, x0:x1] = pixels[y0:y1, x0:x1]
    return Image.fromarray(kept)


@pytest.mark.parametrize("method", ["gclip", "gclip-enclosing", "comclip-softmax", "comclip-sum"])
def test_equations_1_to_5(matcher, plain, photo, method):
    matcher.finder = Fixed()
    both = [(10, 0, 150, 100)] if method == "gclip-enclosing" else BOXES.values()
    subs = [
        plain(blacked_out(photo, *boxes)) for boxes in (*([box] for box in BOXES.values()), both)
    ]
    weights = torch.stack(
        [cos(e, plain(t)) for e, t in zip(subs, [*BOXES, "holding"], strict=True)]
    )
    if method.startswith("comclip"):
        weights = weights.softmax(0) if method.endswith("softmax") else weights / weights.sum()
    fused = plain(Image.open(photo)) + weights @ torch.stack(subs)
    for source in (photo, photo, Image.open(photo)):  # computed, cached, and not from a file
        match = matcher.match(source, CAPTION, method)
        assert match.score == pytest.approx(cos(fused, plain(CAPTION)).item(), abs=1e-4)
    assert match.global_score == pytest.approx(
        cos(plain(Image.open(photo)), plain(CAPTION)).item(), abs=1e-5
    )
    assert [part.weight for part in match.entities] == pytest.approx(weights[:2].tolist(), rel=1e-3)
    assert [part.box for part in match.entities] == list(BOXES.values())


def test_algorithm_1(matcher, plain, photo):
    matcher.finder = Fixed()
    subs = [plain(blacked_out(photo, box)) for box in BOXES.values()]
    wanted = {}
    for text in ("a man holds a sign", "a sign hides a man"):
        fused = plain(Image.open(photo)) + sum(cos(sub, plain(text)) * sub for sub in subs)
        wanted[text] = float(cos(fused, plain(text)))
    triplets = ["a man,holds,a sign", "a sign,hides,a man"]
    match = matcher.match(photo, CAPTION, "gclip-triplets", triplets)
    assert dict(match.triplets) == pytest.approx(wanted, abs=1e-5)
    assert match.score == pytest.approx(sum(wanted.values()) / 2, abs=1e-5)


@pytest.mark.parametrize("caption", [CAPTION, f"{CAPTION} near a dog"])
def test_the_default_score(matcher, plain, photo, caption):
    matcher.finder, picture = Fixed(), Image.open(photo)
    whole = plain(picture)
    wanted = (cos(whole, plain(caption)) + cos(plain(ImageOps.mirror(picture)), plain(caption))) / 2
    beliefs = [0.5, 0.5, 0.01]
    if caption == CAPTION:
        crop, beliefs = plain(picture.crop((4, 12, 76, 108))), beliefs[:2]
        wanted = 0.85 * wanted + 0.075 * (
            cos(crop, plain(caption)) + cos(crop, plain("a man holding"))
        )
    for weight, texts in ((0.45, METHODS["default"].descriptions), (0.25, default.SUBJECTS)):
        cosines = torch.stack([cos(whole, plain(text)) for text in texts])
        wanted -= weight * 0.017 * (cosines / 0.017).logsumexp(0)
    wanted -= 0.015 * (len(beliefs) - sum(beliefs))
    assert matcher.match(photo, caption).score == pytest.approx(wanted.item(), abs=1e-5)


def test_no_detection_and_no_entity(matcher, photo):
    matcher.finder = Fixed()
    unfound = matcher.match(photo, "A dog is chasing a cat", "gclip")
    assert unfound.score == pytest.approx(unfound.global_score, abs=1e-5)
    assert [part.box for part in unfound.entities] == [None, None]
    assert unfound.notes == ("'a dog' was not found.", "'a cat' was not found.")
    for method in METHODS.keys() - {"global"}:
        empty = matcher.match(photo, "...", method)
        assert np.isfinite(empty.score) and not empty.entities and "no entity" in empty.notes[0]
    for caption, message in {" \u200b": "is empty", "a dog and " * 99: "more than 64"}.items():
        with pytest.raises(CiteError, match=message):
            matcher.match(photo, caption)


def test_a_pair_scores_the_same_in_any_company(matcher, shapes_root):
    photos = sorted(shapes_root.glob("*/val*.jpg"))[:3]
    queries = [Query(text) for text in (CAPTION, "a red circle above a blue square", "a man")]
    together = matcher.score([(photo, queries) for photo in photos], list(METHODS.values()))
    for photo, scored in zip(photos, list(together), strict=True):
        for query in queries:
            alone = [
                matcher.match(Image.open(photo), query.caption, name).score for name in METHODS
            ]
            assert [match.score for match in scored[query]] == pytest.approx(alone, abs=2e-3)


SIDE = st.integers(1, 300)


@given(SIDE, SIDE, st.lists(st.floats(0, 1), min_size=4, max_size=4), st.booleans())
def test_a_view_keeps_its_box_and_stays_in_the_photo(width, height, shares, pad):
    (x0, x1), (y0, y1) = sorted(shares[:2]), sorted(shares[2:])
    box = tuple(round(value) for value in (x0 * width, y0 * height, x1 * width, y1 * height))
    photo = Image.new("RGB", (width, height), "blue")
    photo.paste("red", box)
    area = (box[2] - box[0]) * (box[3] - box[1])
    mask, crop = (
        np.array(render(v, photo, photo.size, pad)) for v in (masked([box]), cropped(box))
    )
    assert (mask[..., 0] > 0).sum() == (crop[..., 0] > 0).sum() == area and not mask[..., 2].any()
    assert mask.shape[0] == mask.shape[1] if pad else crop.any(2).all()


@pytest.mark.parametrize("family", ["clip", "blip", "blip-2"])
def test_each_family_agrees_with_its_own_forward(family, photo, tmp_path, tiny_detectors):
    folder = tiny_models.dual_encoder(family, tmp_path)
    matcher = cite.Matcher(folder, tiny_detectors["owlvit"], precision="float32")
    match = matcher.match(photo, CAPTION)
    encoder = matcher.embeddings.encoder
    inputs = encoder.processor(Image.open(photo), return_tensors="pt")
    inputs |= encoder.tokenizer(CAPTION, return_tensors="pt", return_token_type_ids=False)
    if family == "blip":
        wanted = encoder.network(**inputs, use_itm_head=False).itm_score
    else:
        scale = encoder.network.logit_scale.exp() if family == "clip" else 1
        wanted = encoder.network(**inputs).logits_per_image / scale
    assert match.global_score == pytest.approx(float(wanted), abs=1e-5)
    assert encoder.crops_centre == (family == "clip")
    assert np.isfinite(matcher.match(photo, CAPTION, "gclip").score)


def test_a_resnet_through_open_clip(photo, tmp_path, tiny_detectors):
    encoder = load_encoder(tiny_models.open_clip_resnet(tmp_path), Runtime(), "float32")
    found = F.normalize(encoder.photos([Image.open(photo)])[0]), F.normalize(encoder.texts(["a"]))
    wanted = encoder.network(encoder.processor(Image.open(photo))[None], encoder.tokenizer(["a"]))
    torch.testing.assert_close(found, wanted[:2])
    assert encoder.crops_centre
    with pytest.raises(CiteError, match="is not a CLIP"):
        load_encoder(str(tiny_detectors["owlvit"]), Runtime(), "auto")


def test_grounding_dino_scores_by_token_span(photo, tmp_path):
    finder = load_finder(tiny_models.grounding_dino(tmp_path / "model"), CPU, Cache(tmp_path))
    (ab, cd), (alone,), none = found = finder.find(LazyPhoto(photo), [["ab", "c.d"], ["ab"], []])
    network, processor = finder.loaded
    with torch.no_grad():
        outputs = network(**processor(Image.open(photo), "ab. c d.", return_tensors="pt"))
    for one, tokens in ((ab, slice(1, 3)), (cd, slice(4, 6))):
        score, best = outputs.logits[0, :, tokens].sigmoid().amax(1).max(0)
        x, y, width, height = (160 * outputs.pred_boxes[0, best]).tolist()
        box = np.clip([x - width / 2, y - height / 2, x + width / 2, y + height / 2], 0, 160)
        assert (one.score, *one.box) == pytest.approx((score.item(), *box), abs=1e-3)
    assert alone != ab and none == []
    finder.loaded = None  # so that only the cache can answer
    assert finder.find(LazyPhoto(photo), [["ab", "c.d"], ["ab"], []]) == found


@pytest.mark.parametrize("model", ["trained", "trained_reader"])
def test_a_saved_model_finds_what_it_grounds(model, request, photo):
    folder = request.getfixturevalue(model)[1]
    ((found,),) = load_finder(str(folder), CPU, Cache()).find(LazyPhoto(photo), [["a red circle"]])
    (hit,) = cite.load(folder, "cpu").ground(photo, "a red circle")
    assert (*found.box, found.score) == pytest.approx((*hit.box, hit.score), abs=1e-3)


def test_the_index_follows_its_folder(matcher, shapes_root, tmp_path, monkeypatch):
    folder, (*photos, other, spare) = tmp_path / "photos", sorted(shapes_root.glob("*/val*.jpg"))
    (folder / "inner").mkdir(parents=True)
    with pytest.raises(CiteError, match="holds no photos"):
        cite.PhotoIndex(folder, matcher)
    (folder / "broken.jpg").write_text("no")
    with pytest.raises(CiteError, match="None of the 1 photos"):
        cite.PhotoIndex(folder, matcher)
    for photo in photos:
        shutil.copy(photo, folder)
    index = cite.PhotoIndex(folder, matcher)
    assert list(index.unreadable) == [folder / "broken.jpg"]

    shutil.copy(other, folder / photos[0].name)
    shutil.copy(spare, folder / "inner/NEW.JPG")
    (folder / photos[1].name).unlink()
    present = [*folder.glob("val*"), folder / "inner/NEW.JPG"]
    cosines = {path: matcher.match(Image.open(path), CAPTION, "global").score for path in present}
    by_encoder = sorted(cosines, key=cosines.get, reverse=True)
    results = index.search(CAPTION, top=99, rerank=0)
    assert [result.image for result in results] == by_encoder
    assert {r.image: r.score for r in results} == pytest.approx(cosines, abs=1e-5)

    best = sorted(by_encoder[:4], key=lambda path: -matcher.match(path, CAPTION).score)
    results = index.search(CAPTION, top=6, rerank=4)
    assert [result.image for result in results] == best + by_encoder[4:6]
    assert [result.reranked for result in results] == [True] * 4 + [False] * 2

    (folder / "inner/NEW.JPG").rename(folder / "moved.jpg")
    monkeypatch.setattr(matcher.embeddings.encoder, "photos", None)
    assert len(cite.PhotoIndex(folder, matcher).search(CAPTION, 99, 0)) == len(present)


def test_the_commands(tiny_siglip, trained, photo, tmp_path, capsys):
    models = ["--encoder", tiny_siglip, "--detector", str(trained[1]), "--json"]
    main(["match", str(photo), "a red circle", *models, "--out", str(tmp_path / "out.png")])
    match = json.loads(capsys.readouterr().out)
    assert match["entities"][0]["text"] == "a red circle" and Image.open(tmp_path / "out.png").size
    shutil.copy(photo, tmp_path)
    (tmp_path / "broken.png").write_text("no")
    main(["search", str(tmp_path), "a red circle", *models])
    output = capsys.readouterr()
    rows = {row["image"]: row["score"] for row in json.loads(output.out)}
    assert len(rows) == 2 and "broken.png" in output.err
    assert rows[str(tmp_path / photo.name)] == pytest.approx(match["score"])
    for arguments, message in [
        (["match", "absent.jpg", "a dog"], "does not exist"),
        (["match", str(photo), "a dog", "--method", "best"], "not one of"),
        (["match", str(photo), "a dog", "--llm-url", "http://127.0.0.1/v1"], "--llm"),
        (["search", str(photo), "a dog"], "not a folder"),
        (["search", str(tmp_path), "a dog", "--top", "0"], "at least 1"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main([*arguments, *models])


def test_older_weights_are_read_as_tensors_and_never_run(tmp_path):
    folder = tiny_models.dual_encoder("clip", tmp_path)
    wanted = load_encoder(folder, Runtime(), "float32").texts(["a"])
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    torch.testing.assert_close(load_encoder(folder, Runtime(), "float32").texts(["a"]), wanted)

    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CiteError, match="Cannot load"):
        load_encoder(folder, Runtime(), "float32").texts(["a"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_index_is_not_mapped_when_it_is_replaced(matcher, photo, tmp_path, monkeypatch):
    (folder := tmp_path / "photos").mkdir()
    shutil.copy(photo, folder / "a.jpg")
    cite.PhotoIndex(folder, matcher)
    shutil.copy(photo, folder / "b.jpg")
    mapped = []
    monkeypatch.setattr(
        "cite.matching.search.write_tensors",
        lambda path, _: mapped.append(str(path) in Path("/proc/self/maps").read_text()),
    )
    cite.PhotoIndex(folder, matcher)
    assert mapped == [False]
