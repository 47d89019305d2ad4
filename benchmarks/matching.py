"""ComVG from a cold cache, beside a float32 loop that takes each row by itself.

    python benchmarks/matching.py COMVG_ROOT [NEW_CACHE_FOLDER]

The loop does the same work for a row as `cite bench`, but shares none of it with another row.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import finish, print_hardware, report

import cite
from cite.images import read_photo
from cite.matching.benchmarks import read_comvg
from cite.matching.matcher import METHODS
from cite.matching.methods import Evidence
from cite.matching.views import WHOLE, render
from cite.pipeline.lazy_photo import LazyPhoto

NAMES = ("global", "gclip", "default")
SAMPLE = 8  # rows


class Loop:
    def __init__(self, cache):
        self.matcher = cite.Matcher(precision="float32", cache_dir=cache)
        self.encoder = self.matcher.embeddings.encoder
        self.stock = self.matcher.embeddings.texts(METHODS["default"].fixed_texts())
        self.encoder.prepare()
        self.matcher.finder.prepare([])

    def scores(self, path, caption):
        photo, parts = read_photo(path), self.matcher.decomposer.decompose(caption)
        (found,) = self.matcher.finder.find(
            LazyPhoto(photo), [[entity.phrase for entity in parts.entities]]
        )
        methods = [METHODS[name] for name in NAMES]
        texts = [caption, *(text for method in methods for text in method.texts(parts))]
        views = [WHOLE, *(view for method in methods for view in method.views(parts, found))]
        pictures = [render(view, photo, photo.size, self.encoder.crops_centre) for view in views]
        texts = self.stock | {text: self.encoder.texts([text])[0] for text in texts}
        views = {v: self.encoder.photos([p])[0] for v, p in zip(views, pictures, strict=True)}
        return [m.score(Evidence(caption, parts, found, texts, views, {})).score for m in methods]


def main(root, cache):
    print_hardware()
    rows = read_comvg(Path(root), None).rows
    start = time.perf_counter()
    command = [sys.executable, "-m", "cite", "bench", "comvg", root, "--json", "--cache-dir", cache]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    ours = time.perf_counter() - start
    print(json.dumps(result))
    alone, default = (100 * result["methods"][name]["accuracy"] for name in ("global", "default"))
    report("Accuracy of the default", default, "%", at_least=max(90, alone + 1.5))
    report("cite bench, from a cold cache", ours, "s")

    sample = random.Random(0).sample(rows, SAMPLE)
    pairs = [(photo, row.caption) for row in sample for photo in (row.right, row.wrong)]
    loop = Loop(cache)
    start = time.perf_counter()
    plain = np.array([loop.scores(*pair) for pair in pairs])
    theirs = (time.perf_counter() - start) / SAMPLE * len(rows)
    report("The loop, scaled to all rows", theirs, "s")
    report("  against the loop", theirs / ours, "x", at_least=15)
    # The second is the default precision, and reads what the timed run has cached.
    for matcher in (loop.matcher, cite.Matcher(cache_dir=cache)):
        fast = np.array([[matcher.match(*pair, name).score for name in NAMES] for pair in pairs])
        precision, gaps = matcher.embeddings.encoder.precision, np.abs(fast - plain)
        report(f"Difference of scores in {precision}: mean", gaps.mean(), "")
        report("  largest", gaps.max(), "", at_most=1e-3 if precision == "float32" else None)
    finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else temporary)
