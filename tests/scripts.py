"""Run the project's commands, each in a process of its own."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

PROJECT = Path(__file__).parent.parent
STREAMS = {1: "stdout", 2: "stderr"}

# Importing takes most of a short command's time, so commands fork from where that is done.
FORKING = multiprocessing.get_context("forkserver")
FORKING.set_forkserver_preload(
    ["cite.cli.scripts", "cite.training.run", "sklearn.linear_model", "sklearn.cluster"]
)


def script(name, *arguments, cwd):
    with TemporaryDirectory() as logs:
        process = started(name, *arguments, cwd=cwd, logs=Path(logs))
        process.join()
        printed = [Path(logs, stream).read_text() for stream in STREAMS.values()]
    return subprocess.CompletedProcess(name, process.exitcode, *printed)


def started(name, *arguments, cwd, logs):
    path = PROJECT / name if name.endswith(".py") else Path(sys.executable).with_name(name)
    argv = [str(path), *map(str, arguments)]
    process = FORKING.Process(target=_as_main, args=(argv, cwd, dict(os.environ), logs))
    process.start()
    return process


def _as_main(argv, cwd, environment, logs):
    for descriptor, stream in STREAMS.items():
        os.dup2(os.open(logs / stream, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
