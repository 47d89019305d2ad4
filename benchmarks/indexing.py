"""Index generated annotations of Visual Genome's size, and of a tenth of it (Linux).

python benchmarks/indexing.py
"""

import json
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from common import finish, print_hardware, report

from cite.datasets import DATASETS
from cite.features import FeatureSource, Phrases
from cite.pipeline.cache import Cache
from cite.pipeline.index import open_index
from cite.pipeline.phrase_store import distinct_phrases, phrase_table, sample_corpus

PHOTOS, REGIONS = 108_000, 50


class Blank(FeatureSource):
    def encode_photo(self, photo, photo_id):
        raise NotImplementedError

    def encode_phrases(self, phrases):
        return Phrases.of(torch.zeros(len(phrases), 6000))


def generate(root, photos):
    """Nearly every phrase is distinct."""
    chance, words = random.Random(0), [f"word{number}" for number in range(5000)]
    with (root / "region_descriptions.json").open("w") as file:
        for photo in range(photos):
            regions = [
                {
                    "region_id": n,
                    "image_id": photo,
                    "x": 3 * n,
                    "y": photo % 300,
                    "width": 80,
                    "height": 60,
                    "phrase": " ".join(chance.choices(words, k=4)),
                }
                for n in range(REGIONS)
            ]
            file.write(("," if photo else "[") + json.dumps({"id": photo, "regions": regions}))
        file.write("]")
    sizes = [{"image_id": photo, "width": 800, "height": 600} for photo in range(photos)]
    (root / "image_data.json").write_text(json.dumps(sizes))
    ids, held = list(range(photos)), photos // 20
    splits = {"val": ids[:held], "test": ids[held : 2 * held], "train": ids[2 * held :]}
    (root / "densecap_splits.json").write_text(json.dumps(splits))


def measure(root):
    cache, seconds = Cache(root / "cache"), []
    for _ in range(2):
        start = time.perf_counter()
        index = open_index(DATASETS.build({"name": "visual_genome", "root": root}), cache)
        seconds.append(time.perf_counter() - start)
    indexing = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    sample_corpus(index.splits["train"], Blank())
    phrase_table(Blank(), "", distinct_phrases(index.splits["train"], Blank()), cache)
    table = sum(group.bytes for group in cache.groups() if group.kind == "phrases") / 1e9
    return *seconds, indexing, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, table


def main():
    print_hardware()
    for photos in (PHOTOS // 10, PHOTOS):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            generate(Path(folder), photos)
            first, again, memory, with_table, table = pool.submit(measure, Path(folder)).result()
        print(f"{photos:,} photos, {photos * REGIONS:,} regions")
        report("  Indexing", first, "s", at_most=120)
        report("  Reopening", again, "s", at_most=5)
        report("  Peak memory, with the imports", memory, "GB", at_most=4)
        report("  Peak memory after the phrase table", with_table, "GB", at_most=4)
        report("  Phrase table on disk", table, "GB", at_most=1.3)
    finish()


if __name__ == "__main__":
    main()
