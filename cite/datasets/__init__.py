"""One reader a format, all yielding the same samples."""

from cite.datasets import flickr30k, hdf5, shapes
from cite.datasets.base import DATASETS, SPLITS, Dataset, Phrase, Sample

__all__ = ["DATASETS", "SPLITS", "Dataset", "Phrase", "Sample", "flickr30k", "hdf5", "shapes"]
