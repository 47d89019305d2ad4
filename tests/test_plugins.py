"""The examples of docs/extending.md, each in a file of its own and with no other change."""

import json
import re

from scripts import PROJECT, script


def examples():
    """Each block of code, by the name that it registers."""
    blocks = re.findall(r"```python\n(.*?)```", (PROJECT / "docs/extending.md").read_text(), re.S)
    return {re.search(r'register\("(\w+)"', code)[1]: code for code in blocks}


def test_a_new_source_and_a_new_network(small, tmp_path):
    for name in ("tiles", "by_words"):
        (tmp_path / f"{name}.py").write_text(examples()[name])
    own = ["plugins=[tiles,by_words]", *small[:2]]
    settings = ["recipe=demo", "features=tiles", "features.side=4", "model=by_words"]
    quick = ["optim.lr=0.01", "optim.batch_size=16", "trainer.max_epochs=15"]
    trained = script("train.py", *own, *settings, *quick, "run_dir=run", cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["accuracy"] > 2 * metrics["baselines"]["random_proposal"]
    config = json.loads((tmp_path / "run/model/config.json").read_text())
    assert config["features"] == {"name": "tiles", "side": 4}

    baseline = "detector_baseline=false"
    again = script("evaluate.py", *own, "checkpoint=run", baseline, "run_dir=again", cwd=tmp_path)
    assert again.returncode == 0, again.stderr
    first, second = (
        (tmp_path / name / "predictions.jsonl").read_text() for name in ("run", "again")
    )
    assert first == second
