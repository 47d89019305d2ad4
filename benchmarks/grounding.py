"""A new photo with five new phrases, beside one pass of transformers' own OWL-ViT.

    python benchmarks/grounding.py FLICKR30K_ROOT [PRECISION...]

The contenders take turns on the same photos and phrases, from the file to the boxes, on a GPU if
there is one.
"""

import sys
from itertools import batched
from pathlib import Path
from statistics import median

import torch
from common import finish, print_hardware, report, seconds
from PIL import Image

import cite
from cite.datasets import DATASETS
from cite.runtime import choose_device, has_bfloat16

OWL = "google/owlvit-base-patch32"
PHOTOS, WARM_UP, PHRASES = 24, 3, 5
DEVICE = choose_device()


def faster_dtype():
    return torch.bfloat16 if has_bfloat16(DEVICE) else torch.float32


def transformers_pass(dtype=None):
    from transformers import OwlViTForObjectDetection, OwlViTProcessor

    dtype = dtype or faster_dtype()
    model = OwlViTForObjectDetection.from_pretrained(OWL, dtype=dtype).to(DEVICE)
    processor = OwlViTProcessor.from_pretrained(OWL)

    @torch.inference_mode()
    def ground(path, phrases):
        options = {"truncation": True, "return_tensors": "pt", "device": DEVICE}
        outputs = model(**processor(Image.open(path), [phrases], **options).to(DEVICE, dtype))
        return outputs.pred_boxes[0, outputs.logits[0].argmax(0)].cpu()

    return ground


def questions(root):
    """No phrase comes twice."""
    dataset = DATASETS.build({"name": "flickr30k", "root": root})
    samples = [sample for split, sample in dataset.read() if split == "val"]
    texts = dict.fromkeys(phrase.text.lower() for sample in samples for phrase in sample.phrases)
    paths = map(dataset.photo_path, samples[: WARM_UP + PHOTOS])
    return list(zip(paths, map(list, batched(texts, PHRASES, strict=False)), strict=False))


def main(root, *precisions):
    print_hardware()
    dtypes = dict.fromkeys([torch.float32, faster_dtype()])
    theirs = {f"transformers, {dtype}": transformers_pass(dtype) for dtype in dtypes}
    ours = {f"CITE, {name}": cite.load(precision=name).ground for name in precisions or ["auto"]}
    times = {name: [] for name in theirs | ours}
    for question in questions(Path(root)):
        for name, ground in (theirs | ours).items():
            times[name].append(seconds(ground, *question))
    usual = {name: median(found[WARM_UP:]) for name, found in times.items()}
    for name, time in usual.items():
        report(name, time, "s")
        if name in ours:
            ratio = min(map(usual.get, theirs)) / time
            has_target = "auto" in name and DEVICE.type == "cpu"
            report("  against the faster", ratio, "x", at_least=2.2 if has_target else None)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
