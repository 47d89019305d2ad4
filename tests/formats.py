"""Write a Flickr30K Entities folder again in each other format."""

import csv
import json
import pickle
import shutil
from collections import Counter

import numpy as np
from PIL import ExifTags, Image
from scipy.io import savemat

from cite.datasets import DATASETS


def read(name, root, **settings):
    dataset = DATASETS.build({"name": name, "root": root, **settings})
    list(dataset.sources())
    return dataset, list(dataset.read())


def contents(dataset, samples):
    """What a reader yielded, in a form that every format can hold."""
    return Counter(
        (
            split,
            dataset.photo_path(sample).read_bytes(),
            phrase.text.lower(),
            tuple(map(float, box)),
        )
        for split, sample in samples
        for phrase in sample.phrases
        for box in phrase.targets
    )


def dump(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def photo(path, size=(100, 80), colour="white", orientation=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", size, colour).save(path, exif=exif)
    return path


def copy_photos(source, samples, folder):
    folder.mkdir(parents=True)
    for _, sample in samples:
        shutil.copyfile(source.photo_path(sample), folder / sample.file)


def regions(samples):
    for split, sample in samples:
        for number, phrase in enumerate(sample.phrases):
            yield (
                split,
                sample,
                f"{sample.id}_{number}",
                phrase.text,
                [int(v) for v in phrase.targets[0]],
            )


def xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def write_lists(samples, folder):
    for name in ("train", "val", "test"):
        ids = [sample.id for split, sample in samples if split == name]
        (folder / f"referit_{name}_imlist.txt").write_text("\n".join(ids))


def referit_metadata(source, samples, root):
    copy_photos(source, samples, root / "images")
    rows = list(regions(samples))
    dump(root / "referit_imsize.json", {s.file: s.size for _, s in samples})
    dump(
        root / "referit_bbox.json",
        {key: [b[0], b[1], b[2] - 1, b[3] - 1] for _, _, key, _, b in rows},
    )
    for name in ("train", "val", "test"):
        dump(
            root / f"referit_query_{name}.json",
            {key: [text] for split, _, key, text, _ in rows if split == name},
        )
    return "referit"


def referit_raw(source, samples, root):
    copy_photos(source, samples, root / "images")
    write_lists(samples, root)
    (root / "mask").mkdir()
    lines = []
    for _, sample, key, text, (x0, y0, x1, y1) in regions(samples):
        mask = np.full(sample.size[::-1], -1, np.int8)
        mask[y0:y1, x0:x1] = 0
        savemat(root / "mask" / f"{key}.mat", {"segimg_t": mask}, do_compression=True)
        lines.append(f"{key}.jpg~{text}~0.5~0.5\r\n")
    (root / "RealGames.txt").write_text("".join(lines), "utf-8-sig", newline="")
    return "referit"


def referit_refs(source, samples, root):
    copy_photos(source, samples, root / "images")
    rows = list(regions(samples))
    images = [
        {"id": s.id, "file_name": s.file, "width": s.size[0], "height": s.size[1]}
        for _, s in samples
    ]
    objects = [{"id": key, "bbox": xywh(box)} for _, _, key, _, box in rows]
    dump(root / "instances.json", {"images": images, "annotations": objects})
    refs = [
        {
            "split": split,
            "image_id": sample.id,
            "ann_id": key,
            "file_name": "wrong.jpg",
            "sentences": [{"sent": text}],
        }
        for split, sample, key, text, _ in rows
    ]
    (root / "refs(berkeley).p").write_bytes(pickle.dumps(refs, protocol=2))
    return "referit"


def visual_genome(source, samples, root):
    copy_photos(source, samples[::2], root / "VG_100K")
    copy_photos(source, samples[1::2], root / "VG_100K_2")
    entries = {sample.id: [] for _, sample in samples}
    for _, sample, _, text, box in regions(samples):
        entries[sample.id].append(
            dict(zip(("x", "y", "width", "height"), xywh(box), strict=True), phrase=f" {text}\n")
        )
    dump(
        root / "region_descriptions.json",
        [{"id": key, "regions": found} for key, found in entries.items()],
    )
    dump(
        root / "image_data.json",
        [{"image_id": s.id, "width": s.size[0], "height": s.size[1]} for _, s in samples],
    )
    dump(
        root / "densecap_splits.json",
        {
            name: [s.id for split, s in samples if split == name]
            for name in ("train", "val", "test")
        },
    )
    return "visual_genome"


def coco_grounding(source, samples, root):
    copy_photos(source, samples, root / "images")
    for name in ("train", "val", "test"):
        images, objects = [], []
        for sample in (sample for split, sample in samples if split == name):
            for phrase in sample.phrases:
                width, height = map(str, sample.size)
                images.append(
                    {
                        "id": len(images),
                        "file_name": sample.file,
                        "width": width,
                        "height": height,
                        "caption": phrase.caption,
                    }
                )
                start = phrase.caption.index(phrase.text)
                for box in phrase.boxes:
                    spans = [[start, start + len(phrase.text)]]
                    objects.append(
                        {
                            "id": len(objects),
                            "image_id": len(images) - 1,
                            "bbox": xywh(box),
                            "tokens_positive": spans,
                        }
                    )
        dump(root / f"final_separateGT_{name}.json", {"images": images, "annotations": objects})
    return "coco"


def table(source, samples, root):
    copy_photos(source, samples, root / "photos")
    with (root / "boxes.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "phrase", "x0", "y0", "x1", "y1", "split", "caption"])
        for split, sample in samples:
            for number, phrase in enumerate(sample.phrases):
                # A caption of its own keeps a repeated mention apart, as Flickr30K counts it.
                writer.writerow(
                    [
                        sample.file,
                        phrase.text,
                        *phrase.targets[0],
                        split,
                        f"{phrase.caption} {number}",
                    ]
                )
    return "table"


WRITERS = [referit_metadata, referit_raw, referit_refs, visual_genome, coco_grounding, table]
