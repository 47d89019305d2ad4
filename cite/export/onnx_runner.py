"""Ground phrases with the ONNX graphs in this file's folder: python ground.py PHOTO PHRASE...

It needs neither CITE nor torch: pip install onnxruntime tokenizers pillow
"""

import json
import os
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from tokenizers import Tokenizer


class OnnxGrounder:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when it is imported
        from onnxruntime import InferenceSession, set_default_logger_severity

        set_default_logger_severity(3)  # errors; it warns of each constant that it cannot fold
        folder = Path(folder)
        self.settings = settings = json.loads((folder / "onnx.json").read_bytes())
        self.replaced = {int(code): to for code, to in settings["replaced_characters"].items()}
        self.photo_graph = InferenceSession(folder / "photo.onnx")
        self.phrase_graph = InferenceSession(folder / "phrase.onnx")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.encode_special_tokens = True  # a phrase's text is only ever text

    def ground(self, photo: Image.Image, phrases: Sequence[str]) -> list[dict[str, Any]]:
        """Each phrase's box, in pixels of the upright photo."""
        if photo.mode.startswith(("I", "F")):
            raise ValueError("Convert the photo to 8 bits a channel first.")
        photo = ImageOps.exif_transpose(photo).convert("RGBA")
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo).convert("RGB")
        side, size = self.settings["side"], np.array(photo.size * 2, np.float32)
        covered = size / size.max() if self.settings["pads"] else np.ones(4, np.float32)
        square = Image.new("RGB", (side, side), (128, 128, 128))
        width, height = (max(1, round(side * float(share))) for share in covered[:2])
        square.paste(photo.resize((width, height), Image.Resampling.BICUBIC))
        boxes, features = self.photo_graph.run(None, {"pixels": np.asarray(square)})
        regions = {"boxes": (boxes / covered).clip(0, 1), "features": features}
        hits = []
        for phrase in phrases:
            text = unicodedata.normalize("NFKC", phrase).translate(self.replaced).casefold()
            tokens = np.array(self.tokenizer.encode(" ".join(text.split())).ids, np.int64)
            box, score, presence = self.phrase_graph.run(None, {"tokens": tokens} | regions)
            found = {"phrase": phrase, "box": (box * size).tolist(), "score": score.item()}
            present = presence.item() >= self.settings["threshold"]
            hits.append(found | {"presence": presence.item(), "present": present})
        return hits


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    print(json.dumps(OnnxGrounder().ground(Image.open(sys.argv[1]), sys.argv[2:]), indent=2))
