import json
import os
import shutil
import subprocess
import sys

import pytest
from scripts import PROJECT, script, started
from servers import free_port

import cite


def together(commands, cwd):
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for arguments in commands
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), [*outputs, output_of(cwd)]


def output_of(folder):
    logs = sorted(folder.rglob("std*.log"))
    assert logs
    return "".join(path.read_text() for path in logs)


def results(folder):
    metrics = json.loads((folder / "metrics.json").read_text())
    keys = ("phrases", "images", "accuracy", "accuracy_ci95", "by_category", "absence")
    return [metrics[key] for key in keys], (folder / "predictions.jsonl").read_text()


@pytest.fixture(scope="module")
def odd(shapes_root, tmp_path_factory):
    """33 test photos, which make two batches of unequal size, and 7 train photos."""
    root = shutil.copytree(shapes_root, tmp_path_factory.mktemp("odd") / "data")
    photos = (root / "train.txt").read_text().split()
    (root / "test.txt").write_text("\n".join(photos[7:]))
    (root / "train.txt").write_text("\n".join(photos[:7]))
    return ["dataset=flickr30k", f"dataset.root={root}"]


def test_two_nodes_train_and_count_each_phrase_once(odd, tmp_path, tmp_path_factory, monkeypatch):
    port = free_port()
    settings = [*odd, "recipe=demo", "optim.batch_size=8", "optim.average=1", "cache_dir=cache"]
    settings += ["optim.patience=1", "optim.min_gain=0.9", "model.layout=separate", "assign=kmeans"]
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    # Our output goes to files. Now and then, torchrun's own agents complain of each other's exit.
    launcher += [f"--master-port={port}", "--redirects=3"]
    nodes = [
        [*launcher, f"--node-rank={n}", f"--log-dir=node{n}", PROJECT / "train.py", *settings]
        for n in (0, 1)
    ]
    together(nodes, tmp_path)
    first, second = (output_of(tmp_path / f"node{n}") for n in (0, 1))
    assert "(sgd)" in first and "Accuracy on test" in first and "Accuracy" not in second
    assert "Warning" not in first and "site-packages" not in first + second
    (folder,) = tmp_path.glob("runs/*")
    assert results(folder)[0][:2] == [132, 33]

    scoring = [*odd, f"cache_dir={tmp_path / 'cache'}", "detector_baseline=false"]
    cite.evaluate(folder, None, *scoring, run_dir=tmp_path / "alone")
    assert results(tmp_path / "alone") == results(folder)

    slurm = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NODEID": "0"}
    slurm |= {"SLURM_NTASKS_PER_NODE": "2"}
    slurm |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command, tasks = ["evaluate.py", f"checkpoint={folder}", *scoring, "run_dir=slurm"], []
    for task in "01":
        for name, value in (slurm | {"SLURM_PROCID": task, "SLURM_LOCALID": task}).items():
            monkeypatch.setenv(name, value)
        tasks.append(started(*command, cwd=tmp_path, logs=tmp_path_factory.mktemp("logs")))
    for task in tasks:
        task.join(120)
        task.kill()
    assert [task.exitcode for task in tasks] == [0, 0]
    assert results(tmp_path / "slurm") == results(folder)


def test_asking_for_two_devices_starts_two_processes(odd, on_detector, tmp_path):
    settings = [*odd, *on_detector, "trainer.accelerator=cpu", "run_dir=run"]
    done = script("train.py", *settings, "trainer.devices=2", "+trainer.strategy=ddp", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert results(tmp_path / "run")[0][0] == 132
    assert "devices: 2" in (tmp_path / "run/config.yaml").read_text()


def test_a_sweep_on_several_devices_is_refused(tmp_path):
    refused = script("train.py", "-m", "seed=0,1", "trainer.devices=2", cwd=tmp_path)
    assert refused.returncode == 1 and "hydra/launcher=joblib" in refused.stderr
