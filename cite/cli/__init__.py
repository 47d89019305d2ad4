"""Turn arguments and Hydra configs into plain values, and print the results."""

import atexit
import gc
import sys

# Importing torch and transformers makes millions of lasting objects. Scanning them again and
# again, and once more on the way out, would take a third of a short command's time.
gc.set_threshold(200_000)


@atexit.register
def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would report its uncollected objects as leaks
        gc.freeze()
