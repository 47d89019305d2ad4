"""Seconds a photo to fill an empty cache, with the encoders already loaded.

python benchmarks/extraction.py FLICKR30K_ROOT [OVERRIDE...]
"""

import sys
import tempfile
import time

from common import experiment, finish, print_hardware, report

from cite.features import Encoders
from cite.pipeline.extraction import extract
from cite.pipeline.index import open_index
from cite.pipeline.region_store import RegionStore
from cite.pipeline.splits import open_photos


def main(root, *overrides):
    print_hardware()
    with tempfile.TemporaryDirectory() as cache:
        run = experiment(root, "dataset.train_photos=100", f"cache_dir='{cache}'", *overrides)
        encoders = Encoders.build(run.encoders, run.device)
        encoders.prepare()
        photos = open_photos(run.dataset, open_index(run.dataset, run.cache), ["train"])["train"]
        paper = encoders.regions is not None
        start = time.perf_counter()
        extract(run.dataset, RegionStore(encoders, run.cache, run.storage), [(photos, paper)])
        seconds = (time.perf_counter() - start) / len(photos.samples)
    report("Extraction", seconds, "s/photo", at_most=0.5 if paper else None)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
