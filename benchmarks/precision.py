"""What the fast paths cost in accuracy: one saved model under each, on val.

python benchmarks/precision.py FLICKR30K_ROOT MODEL [VARIANT...]
"""

import sys
import tempfile

from common import finish, print_hardware, report

import cite


def main(root, checkpoint, *chosen):
    print_hardware()
    group = "detector" if "detector" in cite.load(checkpoint).model.source.parts else "regions"
    plain = [f"{group}.precision=float32", "trainer.precision=32-true"]
    variants = {
        "auto": [f"{group}.precision=auto"],
        "bfloat16": [f"{group}.precision=bfloat16"],
        "uint8": [*plain, "cache_storage=uint8"],
    }

    def accuracy(overrides):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"split": "val", "run_dir": folder, "detector_baseline": False}
            return 100 * cite.evaluate(checkpoint, root, *overrides, **settings)["accuracy"]

    report("float32", wanted := accuracy(plain), "%")
    for name in chosen or variants:
        report(name, found := accuracy(variants[name]), "%")
        report("  difference", abs(found - wanted), "points", at_most=0.3)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
