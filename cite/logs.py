"""Show CITE's progress on standard error, and none of its libraries' chatter."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Lightning's advice on loader workers and logging intervals does not fit batches of cached rows.
QUIET_WARNINGS = (
    ".*does not have many workers",
    ".*LeafSpec",
    "GPU available but not used",  # only when the user has asked for the CPU
    ".*in eval mode at the start of training",  # a backbone that is fine-tuned is meant to be
    ".*smaller than the logging interval",
)


@contextmanager
def reporting(always: bool = False) -> Iterator[None]:
    """A caller who has set up logging keeps that set-up, unless `always`."""
    log = logging.getLogger("cite")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        for pattern in QUIET_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        if always or not log.hasHandlers():
            log.addHandler(handler := logging.StreamHandler(sys.stderr))
            stack.callback(log.removeHandler, handler)
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.INFO)
        yield
