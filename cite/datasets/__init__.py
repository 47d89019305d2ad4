"""One reader a format, all yielding the same samples."""

from cite.datasets import coco, flickr30k, hdf5, referit, shapes, table, visual_genome
from cite.datasets.base import DATASETS, SPLITS, Dataset, Phrase, Sample

__all__ = ["DATASETS", "SPLITS", "Dataset", "Phrase", "Sample"]
__all__ += ["coco", "flickr30k", "hdf5", "referit", "shapes", "table", "visual_genome"]
