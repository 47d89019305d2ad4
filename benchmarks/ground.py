"""`ground` beside transformers' zero-shot detection pipeline, with the same detector.

python benchmarks/ground.py FOLDER_OF_JPEGS
"""

import sys
import time
from pathlib import Path
from statistics import median

from common import finish, print_hardware, report
from PIL import Image
from transformers import pipeline

import cite

PHRASES = ["a man", "a red shirt", "two children", "the street", "a small brown dog"]
PHOTOS = 3


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def main(folder):
    print_hardware()
    first, *photos = map(str, sorted(Path(folder).glob("*.jpg"))[: PHOTOS + 1])
    grounder = cite.load()
    name = grounder.encoders.proposer.model
    detector = pipeline("zero-shot-object-detection", name, device=grounder.model.device)
    encoded = grounder.encode(first)
    grounder.ground(encoded, "warm-up")
    detector(first, ["warm-up"])

    pairs = [
        (seconds(detector, photo, PHRASES), seconds(grounder.ground, photo, PHRASES))
        for photo in photos
    ]
    theirs, ours = map(median, zip(*pairs, strict=True))
    report("Pipeline: a new photo, five phrases", theirs, "s")
    report("CITE: a new photo, five phrases", ours, "s")
    report("  against the pipeline", theirs / ours, "x", at_least=2)
    further = median(seconds(grounder.ground, encoded, phrase) for phrase in PHRASES * 3)
    report("A further phrase on an encoded photo", 1000 * further, "ms", at_most=30)
    large = Image.open(first).resize((8000, 6000))
    report("A 48-megapixel photo, five phrases", seconds(grounder.ground, large, PHRASES), "s")
    finish()


if __name__ == "__main__":
    main(sys.argv[1])
