"""What all.py measures. Each function gives seconds; a baseline gives them for each size."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from common import experiment, seconds
from grounding import DEVICE, OWL, faster_dtype, transformers_pass
from PIL import Image
from speed import SETTINGS, dense_rates, score, train_epochs

import cite
from cite.grounding.run_folder import write_settings
from cite.images import read_photo
from cite.matching.encoders import DEFAULT_ENCODER
from cite.pipeline.extraction import extract
from cite.pipeline.index import open_index
from cite.pipeline.region_store import open_store
from cite.pipeline.splits import open_photos
from cite.training.config import compose
from cite.training.preparation import prepare
from cite.training.run import train

PHRASES = ["a man", "a red shirt", "two children", "the street", "a small brown dog"]
SCRIPT = f"""
import sys, torch, transformers as hf
from PIL import Image
model = hf.OwlViTForObjectDetection.from_pretrained("{OWL}", dtype={faster_dtype()}).to("{DEVICE}")
processor = hf.OwlViTProcessor.from_pretrained("{OWL}")
for photo in sys.argv[1:]:
    with torch.inference_mode():
        inputs = processor(Image.open(photo), [{PHRASES}], return_tensors="pt")
        model(**inputs.to(model.device, model.dtype))
"""


class Case(NamedTuple):
    ours: Callable
    baseline: Callable
    baseline_is: str
    sizes: tuple[int, int]
    unit: str
    scales: bool = False  # whether the large input is ten times the small
    limits: dict = {}  # noqa: RUF012
    prepare: Callable | None = None


def photos(root, count):
    ids = (root / "train.txt").read_text().split()[:count]
    return [root / "flickr30k-images" / f"{photo}.jpg" for photo in ids]


def new_photos(root, folder, width, count=3):
    """With noise in a corner, so that no cache has them."""
    paths = [folder / f"{width}-{number}.jpg" for number in range(count)]
    for source, path in zip(photos(root, count), paths, strict=True):
        photo = read_photo(source).resize((width, width * 3 // 4))
        photo.paste(
            Image.fromarray(np.random.default_rng().integers(256, size=(8, 8, 3), dtype="u1"))
        )
        photo.save(path)
    return list(map(str, paths))


def command(*arguments):
    call = [sys.executable, *map(str, arguments)]
    return seconds(lambda: subprocess.run(call, check=True, capture_output=True))


def opened(root, count, folder, *overrides):
    run = experiment(root, f"dataset.train_photos={count}", f"cache_dir='{folder}'", *overrides)
    run.source.prepare()
    run.source.encode_photo(read_photo(photos(root, 1)[0]), "")
    return run, open_photos(run.dataset, open_index(run.dataset, run.cache), ["train"])


def extraction(root, count, folder):
    run, splits = opened(root, count, folder)
    store = open_store(run.source, run.cache, run.storage)
    return seconds(extract, run.dataset, store, [(splits["train"], True)])


def plain_extraction(root, counts, folder):
    run, _ = opened(root, 1, folder, "regions.precision=float32")
    spent = seconds(lambda: [run.source.encode_photo(read_photo(p), "") for p in photos(root, 10)])
    return [spent / 10 * count for count in counts]


def at_the_papers_sizes(root, count):
    loop = ["trainer.max_epochs=1", "trainer.limit_val_batches=0"]
    run = experiment(root, *SETTINGS, *loop, f"dataset.train_photos={count}")
    return run, *prepare(run)[:2]


def fill_cache(root, _):
    for count in (30, 150, 300, 1500):
        at_the_papers_sizes(root, count)


def training(root, count, _):
    return train_epochs(*at_the_papers_sizes(root, count))


def evaluation(root, count, _):
    _, model, splits = at_the_papers_sizes(root, count)
    model.network.eval().to(model.device)
    return seconds(score, model, splits["train"])


def dense(task, root, counts):
    rate = dense_rates(experiment(root, *SETTINGS, "trainer.accelerator=cpu"), 1)[task]
    return [at_the_papers_sizes(root, count)[2]["train"].phrase_count / rate for count in counts]


def dense_training(root, counts, _):
    return dense(0, root, counts)


def dense_scoring(root, counts, _):
    return dense(1, root, counts)


def each_new_photo(work, root, width, folder):
    """The median after a first call, which loads the models."""
    return median([seconds(work, path) for path in new_photos(root, folder, width)][1:])


def ask(task, root, width, folder):
    answer = getattr(cite.load(), task)
    return each_new_photo(lambda path: answer(path, PHRASES), root, width, folder)


def plain_ground(root, widths, folder):
    detect = transformers_pass()
    return [each_new_photo(lambda p: detect(p, PHRASES), root, width, folder) for width in widths]


def shell(task, root, count, folder):
    paths = new_photos(root, folder, 500, count)
    return command("-m", "cite", task, folder if count > 1 else paths[0], *PHRASES)


def plain_shell(root, counts, folder):
    one, three = (command("-c", SCRIPT, *new_photos(root, folder, 500, n)) for n in (1, 3))
    return [one + (three - one) / 2 * (count - 1) for count in counts]


def caption_for(name):
    return f"a man is holding sign number {np.random.default_rng().integers(10**6)} {name[-5]}"


def match(root, width, folder):
    matcher = cite.Matcher()
    return each_new_photo(lambda path: matcher.match(path, caption_for(path)), root, width, folder)


def plain_siglip():
    from transformers import AutoModel, AutoProcessor

    model = AutoModel.from_pretrained(DEFAULT_ENCODER).requires_grad_(False)
    return model, AutoProcessor.from_pretrained(DEFAULT_ENCODER)


def plain_match(root, widths, folder):
    (model, processor), detect = plain_siglip(), transformers_pass()

    def work(path):
        photo, texts = Image.open(path), [caption_for(path), "a man holding"]
        detect(path, ["a man", "a sign"])
        model(**processor([photo] * 3, texts, padding="max_length", return_tensors="pt"))

    return [each_new_photo(work, root, width, folder) for width in widths]


def many_photos(root, count, folder):
    """Copies of ten, since an index of so many different ones takes half an hour to build."""
    sources = photos(root, 10)
    for number in range(count):
        shutil.copyfile(sources[number % 10], folder / f"{number}.jpg")


def searches(root, count, folder, refresh, caption=None):
    many_photos(root, count, folder)
    index = cite.PhotoIndex(folder)
    shutil.rmtree(index.path.parent)  # so that the user's cache keeps no trace of it

    def search():
        index.search(caption or caption_for("photo"), rerank=0, refresh=refresh)

    return median(seconds(search) for _ in range(21))


def search(root, count, folder):
    return searches(root, count, folder, refresh=False)


def search_and_rescan(root, count, folder):
    return searches(root, count, folder, refresh=True)


def search_again(root, count, folder):
    return searches(root, count, folder, refresh=True, caption="a man is holding a sign")


def plain_search(root, counts, _):
    model, processor = plain_siglip()

    def work(matrix):
        tokens = processor(text=caption_for("photo"), padding="max_length", return_tensors="pt")
        (matrix @ model.get_text_features(**tokens).pooler_output[0]).topk(10)

    return [median(seconds(work, torch.randn(n, 768)) for _ in range(9)) for n in counts]


def check(root, count, folder):
    for name in ("Sentences", "Annotations", "flickr30k-images"):
        (folder / name).symlink_to((root / name).resolve())
    (folder / "train.txt").write_text("\n".join(path.stem for path in photos(root, count)))
    return command(
        "-m", "cite", "check", "flickr30k", folder, "--no-estimate", f"cache_dir={folder}"
    )


def plain_check(root, counts, _):
    code = "import sys; from PIL import Image\nfor name in sys.argv[1:]: Image.open(name).load()"
    return [command("-c", code, *photos(root, count)) for count in counts]


def sweep(root, count, folder):
    """Copies of one short run, with three seeds to a variant."""
    quick = ["model.M=16", "dataset.train_photos=30", "trainer.max_epochs=1", SETTINGS[0]]
    train(experiment(root, *quick), folder / "0")
    for number in range(count):
        if number:
            shutil.copytree(folder / "0", folder / str(number))
        settings = compose(
            "train", ["dataset=flickr30k", f"seed={number % 3}", f"optim.lr={1 + number // 3}"]
        ).values
        write_settings(folder / str(number), settings)


def report(root, count, folder):
    sweep(root, count, folder)
    return command("-m", "cite", "report", folder)


def plain_report(root, counts, folder):
    sweep(root, 1, folder)
    lines = (folder / "0/predictions.jsonl").read_bytes().splitlines()
    start = command(
        "-c", "import matplotlib.pyplot as p; p.plot([1, 2]); p.savefig('/dev/null', format='png')"
    )
    return [start + count * seconds(lambda: list(map(json.loads, lines))) for count in counts]


DENSE, TEXT = "the dense network, scaled from a batch", "transformers' float32 text tower"
PASS = "one pass of transformers"
CASES = {
    "extraction": Case(
        extraction, plain_extraction, "a float32 loop, scaled from 10", (10, 100), "photos", True
    ),
    "training": Case(
        training, dense_training, DENSE, (150, 1500), "photos, an epoch", True, {}, fill_cache
    ),
    "evaluation": Case(evaluation, dense_scoring, DENSE, (30, 300), "photos", True, {}, fill_cache),
    **{
        task: Case(partial(ask, task), plain_ground, PASS, (500, 8000), "pixels wide")
        for task in ("ground", "detect")
    },
    **{
        f"{task}+shell": Case(
            partial(shell, task),
            plain_shell,
            f"a script of {PASS}",
            (1, 20),
            "photos",
            False,
            {1: 8},
        )
        for task in ("ground", "detect")
    },
    "match": Case(match, plain_match, "that pass and SigLIP", (500, 8000), "pixels wide"),
    "search": Case(search, plain_search, TEXT, (1000, 10_000), "photos", False, {10_000: 0.05}),
    "search+rescan": Case(search_and_rescan, plain_search, TEXT, (1000, 10_000), "photos"),
    "search+same": Case(search_again, plain_search, TEXT, (1000, 10_000), "photos"),
    "check": Case(check, plain_check, "decoding each photo with Pillow", (150, 1500), "photos"),
    "report": Case(report, plain_report, "one plot, and parsing the predictions", (1, 30), "runs"),
}
