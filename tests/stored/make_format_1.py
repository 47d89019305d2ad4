"""How format_1.zip was written: run this in an empty folder, with 0.2.0 and its tests on the path.

Everything in it is generated: drawings, a tiny random detector, and runs on those.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import tiny_models
import torch
import transformers
from test_training import write_hdf5

from cite.datasets.shapes import write_shapes

COMMON = "cache_dir=cache trainer.precision=32-true model.M=4 optim.batch_size=16"
DRAWINGS = f"dataset=flickr30k dataset.root=data {COMMON} trainer.max_epochs=4"
RUNS = {
    "paper": f"{DRAWINGS} recipe=demo regions.grid=3 text.components=2 optim.average=1",
    "detector": f"{DRAWINGS} recipe=detector detector.model=owl detector.precision=float32",
    "hdf5": f"dataset=hdf5 dataset.root=hdf5 {COMMON} trainer.max_epochs=4",
}
TRAIN = """
import os, cite.cli.train, cite.training.module as m
m.GroundingModule.on_train_epoch_start = lambda self: self.current_epoch == {} and os._exit(0)
cite.cli.train.main()
"""

write_shapes(Path("data"), {"train": 12, "val": 3, "test": 3}, 0)
Path("hdf5").mkdir()
write_hdf5(Path("hdf5"))
torch.manual_seed(0)
tokenizer = tiny_models.clip_tokenizer()
ends = {"bos_token_id": len(tokenizer) - 2, "eos_token_id": len(tokenizer) - 1}
size = tiny_models.SIZE | {"hidden_size": 16, "intermediate_size": 16}
config = transformers.OwlViTConfig(
    text_config=size | ends | {"vocab_size": len(tokenizer), "max_position_embeddings": 32},
    vision_config=size | {"image_size": 48, "patch_size": 8},
    projection_dim=16,
)
tiny_models.save("owl", transformers.OwlViTForObjectDetection(config), tokenizer)

for name, settings in RUNS.items():
    for state, epoch in {"finished": -1, "killed": 2}.items():
        command = [sys.executable, "-c", TRAIN.format(epoch), *settings.split()]
        subprocess.run([*command, f"run_dir={state}/{name}"], check=True)
    Path(f"{name}.txt").write_text(settings)
for kind in {path.name for path in Path("cache").iterdir()} - {"text"}:
    shutil.rmtree(Path("cache", kind))
shutil.make_archive("../format_1", "zip")
