"""Every interface, on a small and a large input: time, peak memory and the ratio to a baseline.

    python benchmarks/all.py FLICKR30K_ROOT [CASE...]

It needs Linux, and 1,500 train photos. Each measure has a process of its own. Memory is that
process's own, with its children's: mapped files are the system's to drop.
"""

import multiprocessing
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from cases import CASES
from common import finish, print_hardware, report


def megabytes(process):
    with suppress(OSError, TypeError):  # it has just ended
        own = int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
        return own / 1024 + sum(map(megabytes, children))
    return 0


def measure(work, *arguments):
    """The seconds that `work` reports, and its peak memory."""
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        (worker,) = multiprocessing.active_children()
        outcome, peak = pool.apply_async(work, (*arguments, Path(folder))), 0
        while not outcome.ready():
            peak = max(peak, megabytes(worker.pid))
            outcome.wait(0.05)
        pool.close()
        pool.join()  # a worker that is terminated leaves its locks behind
        return outcome.get(), peak


def main(root, *chosen):
    print_hardware()
    for name in chosen or CASES:
        case = CASES[name]
        print(f"\n{name}, against {case.baseline_is}")
        if case.prepare:
            measure(case.prepare, Path(root))
        figures = [measure(case.ours, Path(root), size) for size in case.sizes]
        baselines, _ = measure(case.baseline, Path(root), case.sizes)
        for size, (time, peak), base in zip(case.sizes, figures, baselines, strict=True):
            report(f"  {size:,} {case.unit}", time, "s", at_most=case.limits.get(size))
            report("    peak memory", peak, "MB")
            report(f"    against the baseline's {base:.3g} s", base / time, "x")
        if case.scales:
            (short, low), (long, high) = figures
            report("  time for ten times the photos", long / short, "x", at_most=11)
            report("  memory for ten times the photos", high / low, "x", at_most=1.15)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
