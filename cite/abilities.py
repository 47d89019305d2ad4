"""What a source of features can do. Code above it asks this, and never which source it has."""

from enum import Flag, auto


class Can(Flag):
    NOTHING = 0
    ENCODE_PHOTOS = auto()  # any photo and any phrase, and not only those of one data set
    ENCODE_BOXES = auto()  # features for given boxes, such as the ground truth
    # Zero-shot: a phrase's key times a region's features is a logit. Every photo has as many.
    SCORE_REGIONS = auto()
