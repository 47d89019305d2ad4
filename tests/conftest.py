import json
import os
from pathlib import Path

import pytest
import tiny_models
import torch
from hypothesis import settings

import cite
from cite.datasets import DATASETS

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

SHAPES = {"train": 40, "val": 10, "test": 10}
SLOWEST = (
    "real_data instances reader sweeps processes install training systems datasets resume table"
)


def pytest_collection_modifyitems(items):
    """The slowest files first, so that the workers end together."""
    places = {f"test_{name}.py": place for place, name in enumerate(SLOWEST.split())}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """Tests never touch the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CITE_CACHE", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(False)  # a run on a GPU may have left it on


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("CITE_TEST_DATA"):
        pytest.skip("set CITE_TEST_DATA to the folder of real data sets")
    return Path(os.environ["CITE_TEST_DATA"])


@pytest.fixture(scope="session")
def shapes_root(tmp_path_factory):
    """A small data set in the Flickr30K Entities layout. Copy it before you change it."""
    settings = {"name": "shapes", "root": tmp_path_factory.mktemp("shapes"), **SHAPES}
    return DATASETS.build(settings).entities.root


@pytest.fixture(scope="session")
def small(shapes_root):
    """Overrides for a quick run of the paper's method."""
    return [
        "dataset=flickr30k",
        f"dataset.root={shapes_root}",
        "recipe=demo",
        "trainer.precision=32-true",  # so that tolerances hold on any hardware
        "trainer.max_epochs=2",
    ]


@pytest.fixture(scope="session")
def repeatable(small):
    """A CPU needs no setting for a run to repeat exactly."""
    return [*small, "+trainer.deterministic=true"] if torch.cuda.is_available() else small


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Train with train.py's overrides; returns the metrics and the run's folder."""

    def start(*overrides):
        folder = tmp_path_factory.mktemp("run")
        return cite.train(None, *overrides, run_dir=folder).metrics, folder

    return start


@pytest.fixture(scope="session")
def trained(run, small):
    return run(*small, "trainer.max_epochs=12")


@pytest.fixture(scope="session")
def tiny_detectors(tmp_path_factory):
    """Folders with a tiny random OWL-ViT and OWLv2, in the hub's format."""
    import transformers

    torch.manual_seed(0)
    tokenizer, size = tiny_models.clip_tokenizer(), tiny_models.SIZE
    folders = {}
    for family in ("OwlViT", "Owlv2"):
        config = getattr(transformers, f"{family}Config")(
            text_config=size
            | {
                "vocab_size": len(tokenizer),
                "max_position_embeddings": 32,
                "bos_token_id": len(tokenizer) - 2,
                "eos_token_id": len(tokenizer) - 1,
            },
            vision_config=size | {"image_size": 96, "patch_size": 16},
            projection_dim=32,
        )
        model = getattr(transformers, f"{family}ForObjectDetection")(config)
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                torch.nn.init.normal_(weight, std=0.02 if name.startswith("box_head") else 0.15)
        model.box_head.dense2.bias.data = torch.tensor([0, 0, 0.8, 0.8])  # the size of a shape
        folder = folders[family.lower()] = tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folders


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    return tiny_models.dual_encoder("siglip", tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def on_detector(tiny_detectors):
    return [
        "recipe=detector",
        f"detector.model={tiny_detectors['owlvit']}",
        "detector.precision=float32",
        "model=reader",
        "model.M=8",
        "trainer.max_epochs=2",
    ]


@pytest.fixture(scope="session")
def trained_reader(run, small, on_detector):
    return run(*small, *on_detector, "trainer.max_epochs=8", "optim.batch_size=32", "optim.lr=6e-3")


@pytest.fixture(scope="session")
def trained_ranker(run, small, on_detector):
    return run(*small, *on_detector, "model=ranker", "optim.batch_size=32", "optim.lr=6e-3")


@pytest.fixture(scope="session")
def predictions():
    return lambda folder: list(
        map(json.loads, (folder / "predictions.jsonl").read_text().splitlines())
    )
