"""Peak memory and time of a training epoch, on some photos and on ten times as many (Linux).

    python benchmarks/memory.py FLICKR30K_ROOT [OVERRIDE...]

It counts the process's own memory. Mapped cache files are the system's to drop.
"""

import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

from common import experiment, finish, print_hardware, report
from lightning import Callback
from speed import SETTINGS

from cite.training.fit import build_trainer, fit
from cite.training.run import prepare

PHOTOS = (150, 1500)


class PeakMemory(Callback):
    megabytes = 0

    def on_after_backward(self, trainer, module):
        kilobytes = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        self.megabytes = max(self.megabytes, int(kilobytes) / 1024)


def measure(root, overrides):
    run = experiment(
        root, *SETTINGS, "trainer.max_epochs=1", "trainer.limit_val_batches=0", *overrides
    )
    model, splits = prepare(run)
    peak = PeakMemory()
    with tempfile.TemporaryDirectory() as folder:
        trainer, schedule = build_trainer(run, Path(folder))
        trainer.callbacks.append(peak)
        start = time.perf_counter()
        fit(trainer, schedule, run, model.network, splits["train"], splits["val"])
    return peak.megabytes, time.perf_counter() - start


def main(root, *overrides):
    print_hardware()
    # Fill the cache first, or the encoders would count against whichever size came first.
    prepare(experiment(root, *SETTINGS, f"dataset.train_photos={PHOTOS[-1]}", *overrides))
    peaks = []
    for photos in PHOTOS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak, seconds = pool.apply(
                measure, (root, [f"dataset.train_photos={photos}", *overrides])
            )
        report(f"{photos} photos: peak memory", peak, "MB")
        report(f"{photos} photos: an epoch", seconds, "s")
        peaks.append(peak)
    report("Memory for ten times the photos", peaks[1] / peaks[0], "x", at_most=1.15)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
