"""What the fast paths cost in accuracy: one saved model under each, on the test split.

python benchmarks/precision.py FLICKR30K_ROOT MODEL [VARIANT...]
"""

import io
import sys
from dataclasses import replace
from pathlib import Path

from common import experiment, finish, report

from cite.grounding.evaluation import score_split
from cite.grounding.saved import load_model
from cite.pipeline.cache import pack_regions, unpack_regions
from cite.pipeline.index import open_index
from cite.pipeline.splits import join_features, open_photos


def main(root, folder, *variants):
    run = experiment(root)
    model = load_model(Path(folder), run.device)
    opened = open_photos(run.dataset, open_index(run.dataset, run.cache), ["test"])
    split = join_features(
        run.dataset, opened, model.encoders, model.config.text_state, run.cache, "float16"
    )["test"]
    one_byte = replace(
        split, regions=lambda place: unpack_regions(pack_regions(split.regions(place), "uint8"))
    )

    def accuracy(precision, features):
        model.config.precision = precision
        return 100 * score_split(model, features, None, io.StringIO()).tally.share("accuracy")

    plain = accuracy("32-true", split)
    report("float32", plain, "%")
    for name, variant in {
        "uint8": ("32-true", one_byte),
        "bfloat16": ("bf16-mixed", split),
    }.items():
        if name in variants or not variants:
            found = accuracy(*variant)
            report(name, found, "%")
            report("  difference", abs(found - plain), "points", at_most=0.2)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
