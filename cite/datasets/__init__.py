"""One reader a format, all yielding the same samples."""

from cite.datasets import (
    coco,
    flickr30k,
    hdf5,
    mixture,
    odvg,
    referit,
    shapes,
    table,
    transvg,
    visual_genome,
    voc,
    yolo,
)
from cite.datasets.base import DATASETS, SPLITS, Dataset, Phrase, Sample, recognise

__all__ = ["DATASETS", "SPLITS", "Dataset", "Phrase", "Sample", "recognise"]
__all__ += ["coco", "flickr30k", "hdf5", "mixture", "referit", "shapes", "table", "visual_genome"]
__all__ += ["odvg", "transvg", "voc", "yolo"]
