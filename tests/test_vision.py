import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from torch.nn import functional as F

from cite.boxes import iou
from cite.errors import CiteError
from cite.features import PROPOSERS, REGION_ENCODERS
from cite.features.detector import Detector, stretched
from cite.runtime import choose_device, has_bfloat16, has_int8

FAST = [
    pytest.param(name, marks=pytest.mark.skipif(not has(torch.device("cpu")), reason=f"no {name}"))
    for name, has in {"int8": has_int8, "bfloat16": has_bfloat16}.items()
]
OBJECTS = [[40.0, 60, 200, 220], [300, 120, 440, 330]]


@pytest.fixture
def photo():
    picture = Image.new("RGB", (500, 375), "white")
    ImageDraw.Draw(picture).ellipse(OBJECTS[0], "red")
    ImageDraw.Draw(picture).rectangle(OBJECTS[1], "blue")
    return picture


def edge_boxes(photo, **settings):
    return PROPOSERS.build({"name": "edge_boxes", **settings}).propose(photo, "").boxes


def test_edge_boxes_find_objects(photo):
    found = edge_boxes(photo, count=20)
    assert len(found) <= 20
    assert iou(torch.tensor(OBJECTS), found).amax(1).min() > 0.75


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (200, 100)])
def test_a_blank_photo_gets_itself_as_its_box(size):
    assert edge_boxes(Image.new("RGB", size, "grey")).tolist() == [[0, 0, *size]]


def test_a_structured_forest_supplies_the_edges(photo, tmp_path):
    """One tree of one leaf, which sees no edge anywhere."""
    options = {
        "stride": 2,
        "shrinkNumber": 2,
        "patchSize": 32,
        "patchInnerSize": 16,
        "numberOfGradientOrientations": 4,
        "gradientSmoothingRadius": 0,
        "regFeatureSmoothingRadius": 2,
        "ssFeatureSmoothingRadius": 8,
        "gradientNormalizationRadius": 4,
        "selfsimilarityGridSize": 5,
        "numberOfTrees": 1,
        "numberOfTreesToEvaluate": 1,
    }
    lists = {
        "childs": "[0]",
        "featureIds": "[0]",
        "thresholds": "[0.]",
        "edgeBoundaries": "[0, 0, 0]",
        "edgeBins": "[0]",
    }
    lines = ["%YAML:1.0", "options:", *(f"   {key}: {value}" for key, value in options.items())]
    (tmp_path / "forest.yml").write_text(
        "\n".join([*lines, *(f"{key}:\n   - {row}" for key, row in lists.items())]) + "\n"
    )
    assert edge_boxes(photo, edge_model=tmp_path / "forest.yml").tolist() == [[0, 0, 500, 375]]
    (tmp_path / "wrong.yml").write_text("not a model")
    with pytest.raises(CiteError, match="structured-forest"):
        edge_boxes(photo, edge_model=tmp_path / "wrong.yml")


def test_proposal_files(photo, tmp_path):
    def read(text, **settings):
        (tmp_path / "7.txt").write_text(text, newline="")
        return (
            PROPOSERS.build({"name": "files", "folder": tmp_path, **settings})
            .propose(photo, "7")
            .boxes.tolist()
        )

    assert read("\ufeff  1.0e+01 0 2.0e+01 900\r\n\r\n1,2,3,4\r\n") == [
        [10, 0, 20, 375],
        [1, 2, 3, 4],
    ]
    assert read("1 1 5 5 0.9\n2 2 6 6 0.1", corners="inclusive1", count=1) == [[0, 0, 5, 5]]
    for wrong in ("1 2 3", "5 5 1 1", "a b c d", "1 2 nan 4"):
        with pytest.raises(CiteError, match=r"7\.txt"):
            read(wrong)


@pytest.fixture(scope="module")
def vgg(tmp_path_factory):
    torch.manual_seed(0)
    model = timm.create_model("vgg11").eval()
    path = tmp_path_factory.mktemp("vgg") / "own.pth"
    torch.save(model.state_dict(), path)
    return model, {"name": "timm", "model": "vgg11", "weights": path, "side": 224}


def test_fc7_of_the_whole_photo_is_vggs_own(vgg, photo):
    model, settings = vgg
    square = photo.resize((224, 224))
    encoder = REGION_ENCODERS.build(settings | {"precision": "float32"})
    mean, deviation = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    pixels = ((torch.tensor(np.array(square)) / 255 - mean) / deviation).permute(2, 0, 1)
    with torch.no_grad():
        wanted = F.normalize(
            model.forward_head(model.forward_features(pixels[None]), pre_logits=True)
        )
    torch.testing.assert_close(
        encoder.encode(square, torch.tensor([[0.0, 0, 224, 224]])), wanted, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("precision", FAST)
def test_fast_vgg_matches_float32(vgg, photo, precision):
    boxes = torch.tensor([*OBJECTS, [499, 374, 500, 375]])
    plain, fast = (
        REGION_ENCODERS.build(vgg[1] | {"precision": p, "side": 80}) for p in ("float32", precision)
    )
    features = fast.encode(photo, boxes)
    assert F.cosine_similarity(plain.encode(photo, boxes), features)[:2].min() > 0.995
    assert plain.identity() != fast.identity()
    if precision == "int8":  # a row owes nothing to the annotated boxes beside it
        torch.testing.assert_close(fast.encode(photo, boxes[:1]), features[:1], atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["resnet10t", "test_vit"])
def test_other_backbones_with_own_weights(photo, tmp_path, name):
    torch.save(timm.create_model(name).state_dict(), tmp_path / "own.pth")
    encoder = REGION_ENCODERS.build(
        {"name": "timm", "model": name, "weights": tmp_path / "own.pth"}
    )
    first, second = encoder.encode(photo, torch.tensor(OBJECTS))
    assert first.norm() == pytest.approx(1, abs=1e-3) and not torch.allclose(
        first, second, atol=1e-3
    )


@pytest.mark.parametrize("size", [(1, 1), (500, 375), (31, 700)])
def test_stretching_matches_pillow(photo, size):
    picture = photo.resize(size)
    wanted = np.array(picture.resize((40, 40), Image.Resampling.BICUBIC), float)
    assert np.abs(stretched(picture, 40, choose_device()).cpu().numpy() - wanted).mean() < 1


@pytest.mark.parametrize("family", ["owlvit", "owlv2"])
def test_detector_features_give_the_librarys_boxes_and_logits(tiny_detectors, photo, family):
    import transformers

    folder, phrases = tiny_detectors[family], ["a red ball", "box"]
    detector = Detector(model=str(folder), precision="float32")
    regions, texts = detector.encode_photo(photo, ""), detector.encode_phrases(phrases)

    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(folder)
    normalise = transformers.OwlViTImageProcessor(do_resize=False, do_center_crop=False)
    (pixels,) = normalise(detector._square(photo).numpy(), return_tensors="pt")["pixel_values"]
    with torch.no_grad():
        wanted = model(
            pixel_values=pixels[None],
            **transformers.CLIPTokenizer.from_pretrained(folder)(
                phrases, padding=True, return_tensors="pt"
            ),
        )
    logits = regions.features.float() @ texts.keys.T
    torch.testing.assert_close(logits, wanted.logits[0], atol=0.02, rtol=0.01)
    centre, span = wanted.pred_boxes[0].chunk(2, dim=1)
    frame = torch.tensor([500, 500 if family == "owlv2" else 375] * 2)  # OWLv2 pads to a square
    boxes = (
        (torch.cat([centre - span / 2, centre + span / 2], dim=1) * frame)
        .clamp_min(0)
        .minimum(torch.tensor([500, 375] * 2))
    )
    torch.testing.assert_close(regions.boxes, boxes, atol=0.01, rtol=0)


@pytest.mark.parametrize(("family", "kind"), [("owlvit", "OwlViT"), ("owlv2", "Owlv2")])
def test_the_detector_sees_the_pixels_of_the_librarys_processor(
    tiny_detectors, photo, family, kind
):
    import transformers

    processor = getattr(transformers, f"{kind}ImageProcessor")(size={"height": 96, "width": 96})
    (wanted,) = processor(photo, do_normalize=False, return_tensors="pt")["pixel_values"]
    found = Detector(model=str(tiny_detectors[family]))._square(photo).permute(2, 0, 1) / 255
    assert (found - wanted).abs().mean() < 0.015  # the two smooth edges differently


def test_a_detector_published_only_as_a_pickle_loads_and_runs_no_code(
    tiny_detectors, photo, tmp_path
):
    folder = shutil.copytree(tiny_detectors["owlvit"], tmp_path / "old")
    weights = load_file((folder / "model.safetensors").rename(tmp_path / "weights"))

    def features(folder):
        return Detector(model=str(folder), precision="float32").encode_photo(photo, "").features

    with pytest.raises(CiteError, match=r"no model\.safetensors or pytorch_model\.bin"):
        features(folder)
    torch.save(weights | {"code": print}, folder / "pytorch_model.bin")
    with pytest.raises(CiteError, match="more than tensors"):
        features(folder)
    torch.save(weights, folder / "pytorch_model.bin")
    assert torch.equal(features(folder), features(tiny_detectors["owlvit"]))


@pytest.mark.parametrize("precision", FAST)
def test_fast_detector_matches_float32(tiny_detectors, photo, precision):
    plain, fast = (
        Detector(model=str(tiny_detectors["owlvit"]), precision=p) for p in ("float32", precision)
    )
    wanted, found = plain.encode_photo(photo, ""), fast.encode_photo(photo, "")
    assert F.cosine_similarity(wanted.features.float(), found.features.float()).mean() > 0.99
    torch.testing.assert_close(found.boxes, wanted.boxes, atol=2, rtol=0)
    assert not torch.equal(found.features, wanted.features) and plain.identity() != fast.identity()


@pytest.mark.parametrize(("name", "kept"), [("vgg11", "features.0"), ("resnet10t", "layer")])
def test_weights_under_other_names_are_refused(photo, tmp_path, name, kept):
    with torch.device("meta"):
        shapes = timm.create_model(name).state_dict()
    weights = {
        key: torch.zeros(value.shape) for key, value in shapes.items() if key.startswith(kept)
    }
    torch.save(weights | {"conv1_2.weight": torch.ones(1)}, tmp_path / "caffe.pth")
    encoder = REGION_ENCODERS.build(
        {"name": "timm", "model": name, "weights": tmp_path / "caffe.pth"}
    )
    with pytest.raises(CiteError, match=r"Cannot load .*caffe\.pth"):
        encoder.encode(photo, torch.tensor(OBJECTS))
