"""What tiles gain on small objects, and what they cost on large ones, with the bundled model.

    python benchmarks/tiles.py COCO_ROOT [SPLIT]

Sheets of twelve COCO photos stand for large photos of small objects, and single photos at four
times their size for a camera's ordinary ones. Each is asked for the classes that it has.
"""

import sys
from collections import Counter, defaultdict
from itertools import batched, islice

import torch
from common import print_hardware, report
from PIL import Image

import cite
from cite.boxes import HIT_IOU, iou
from cite.datasets import DATASETS
from cite.images import read_photo
from cite.tiles import USUAL_TILES

CELL, ACROSS, DOWN = 640, 4, 3
SHEETS, SINGLES = 8, 24


def sheet(dataset, samples, across, cell):
    """The picture, and each class's boxes in it."""
    picture = Image.new("RGB", (across * cell, len(samples) // across * cell), "grey")
    objects = defaultdict(list)
    for place, sample in enumerate(samples):
        photo = read_photo(dataset.photo_path(sample))
        scale, corner = cell / max(photo.size), (place % across * cell, place // across * cell)
        picture.paste(photo.resize([round(side * scale) for side in photo.size]), corner)
        for phrase in sample.phrases:
            objects[phrase.text] += list(
                torch.tensor(phrase.boxes) * scale + torch.tensor(corner * 2)
            )
    return picture, {name: torch.stack(boxes) for name, boxes in objects.items()}


def found(hits, objects):
    """How many objects have a hit of their class on them, counting at most one for each hit."""
    count = 0
    for name, boxes in objects.items():
        if own := [hit.box for hit in hits if hit.phrase == name]:
            overlaps, nearest = iou(torch.tensor(own), boxes).max(1)
            count += len(nearest[overlaps >= HIT_IOU].unique())
    return count


def measure(grounder, label, pictures):
    counts = {tiles: Counter() for tiles in (0, USUAL_TILES)}
    for picture, objects in pictures:
        photo, names = grounder.encode(picture), list(objects)
        for tiles, count in counts.items():
            count["right"] += found(grounder.ground(photo, names, tiles=tiles), objects)
            count["tiled"] += bool(photo.tiled)
            hits = grounder.detect(photo, names, tiles=tiles)
            count.update(pictures=1, names=len(names), objects=sum(map(len, objects.values())))
            count.update(shown=len(hits), found=found(hits, objects))
    for tiles, count in counts.items():
        print(f"{label}, tiles={tiles}: {count['names']} names, {count['objects']} objects")
        for name, (part, whole) in {
            "ground: accuracy": ("right", "names"),
            "ground: pictures that it tiles": ("tiled", "pictures"),
            "detect: precision": ("found", "shown"),
            "detect: recall": ("found", "objects"),
        }.items():
            report(f"  {name}", 100 * count[part] / count[whole], "%")


def main(root, split="test"):
    print_hardware()
    grounder, dataset = cite.load(), DATASETS.build({"name": "coco", "root": root})
    samples = [sample for name, sample in dataset.read() if name == split and sample.phrases]
    groups = islice(batched(samples, ACROSS * DOWN, strict=False), SHEETS)
    measure(grounder, "Sheets", (sheet(dataset, group, ACROSS, CELL) for group in groups))
    singles = (sheet(dataset, [sample], 1, 4 * CELL) for sample in samples[:SINGLES])
    measure(grounder, "Enlarged", singles)


if __name__ == "__main__":
    main(*sys.argv[1:])
