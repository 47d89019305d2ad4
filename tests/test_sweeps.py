import csv
import json
import re
import shutil
from statistics import fmean, stdev

import numpy as np
import pytest
import yaml
from browser import browser_page, each_width, needs_chromium, right_edge
from reference import experiment
from scripts import PROJECT, script
from test_commands import snapshot
from test_plugins import examples

import cite
from cite.cli.main import main


def table(folder, name):
    with (folder / "report" / f"{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def metrics_of(folders):
    return [json.loads((folder / "metrics.json").read_text()) for folder in folders]


@pytest.fixture(scope="module")
def sweep(small, tmp_path_factory):
    """Run once for K=4 alone, and then again with more jobs."""
    home = tmp_path_factory.mktemp("sweep")
    common = [*small, "model.M=8,16", "seed=0,1", "run_dir=sweep"]
    first = script("train.py", "-m", "model.K=4", *common, cwd=home)
    assert first.returncode == 0, first.stderr
    before = {path: data for path, data in snapshot(home).items() if path.name != "multirun.yaml"}
    second = script("cite-train", "-m", *common, "model.K=1,4", cwd=home)
    assert second.returncode == 0, second.stderr
    assert second.stdout.count("Skipped, since it has finished") == 4
    assert before.items() <= snapshot(home).items()
    return home / "sweep"


def test_the_report_of_a_sweep(sweep, predictions, capsys):
    main(["report", str(sweep), "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert [(row["system"], row["K"], row["M"], row["seeds"]) for row in printed["systems"]] == [
        ("Similarity Network", 1, 8, 2),
        ("Similarity Network", 1, 16, 2),
        ("CITE, learned", 4, 8, 2),
        ("CITE, learned", 4, 16, 2),
    ]
    folders = list(sweep.glob("*K-4_M-16*"))
    accuracies = [metrics["accuracy"] for metrics in metrics_of(folders)]
    for name in ("systems", "accuracy_by_k", "accuracy_by_m"):
        last = table(sweep, name)[-1]
        assert float(last["accuracy"]) == pytest.approx(fmean(accuracies))
        assert float(last["deviation"]) == pytest.approx(stdev(accuracies))
    assert len(table(sweep, "learning_curves")) == 8 * 2

    best = max(sorted(folders), key=lambda folder: metrics_of([folder])[0]["val_accuracy"])
    weights = np.array([row["concept_weights"] for row in predictions(best)])
    rows = [row for row in table(sweep, "concept_weights") if row["category"] == "(all)"][-4:]
    assert [float(row["mean"]) for row in rows] == pytest.approx(weights.mean(0))
    assert [float(row["sd"]) for row in rows] == pytest.approx(weights.std(0))

    page = (sweep / "report/index.html").read_text()
    assert (
        not re.search(r'(src|href)="(?!data:)', page) and page.count('<img class="plot"') == 3 + 2
    )
    assert page.count('<div class="gallery"><img') == 4
    assert (sweep / "report/accuracy_by_k.png").stat().st_size > 5000


@needs_chromium
def test_the_report_in_a_browser(sweep):
    if not (sweep / "report").exists():
        main(["report", str(sweep)])
    best = max(table(sweep, "systems"), key=lambda row: float(row["val accuracy"]))
    with browser_page() as page:
        page.goto((sweep / "report/index.html").as_uri())
        assert page.locator("tr.best td").all_inner_texts()[1:3] == [best["K"], best["M"]]
        heads = page.locator("table").first.locator("th")
        assert heads.all_inner_texts()[:4] == ["System", "K", "M", "Accuracy"]
        for width in each_width(page):
            assert right_edge(heads.nth(3)) <= width
            # Not shrunk to fit, so that their lettering keeps its size.
            for picture in page.locator("img:visible").all():
                assert picture.bounding_box()["width"] >= 0.45 * picture.evaluate(
                    "p => p.naturalWidth"
                )


def test_a_report_keeps_text_as_text_and_others_files_whole(trained, tmp_path):
    folder = shutil.copytree(trained[1], tmp_path / "run")
    lines = (folder / "predictions.jsonl").read_text().splitlines()
    hostile = {"phrase": "=1+1<script>x</script>", "categories": ["$\\nope{$<b>"]}
    rows = [json.dumps(json.loads(line) | hostile) for line in lines]
    (folder / "predictions.jsonl").write_text("\n".join(rows))
    (folder / "report").mkdir()
    (folder / "report/mine.csv").write_text("mine")
    with pytest.raises(SystemExit, match="not a report's"):
        main(["report", str(folder)])
    (folder / "report/mine.csv").rename(folder / "mine.csv")
    main(["report", str(folder)])
    (folder / "mine.csv").rename(folder / "report/mine.csv")
    main(["report", str(folder)])
    assert (folder / "report/mine.csv").read_text() == "mine"
    assert "<script" not in (folder / "report/index.html").read_text()
    assert table(folder, "frequent_phrases")[0]["phrase"].startswith("'=1+1")
    with pytest.raises(SystemExit, match="no finished run"):
        main(["report", str(folder / "model")])


def test_an_assignment_with_a_config_of_its_own(small, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(examples()["even"])
    (tmp_path / "my_conf/assign").mkdir(parents=True)
    (tmp_path / "my_conf/assign/even.yaml").write_text("name: even")
    own = ["--config-dir", "my_conf", "plugins=[mine]"]
    trained = script("train.py", *own, "assign=even", *small, "run_dir=run", cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    monkeypatch.syspath_prepend(tmp_path)
    scoring = [*small[:2], "plugins=[mine]", "detector_baseline=false"]
    cite.evaluate(tmp_path / "run", None, *scoring, run_dir=tmp_path / "again")
    first, second = metrics_of([tmp_path / "run", tmp_path / "again"])
    assert first["accuracy"] == second["accuracy"]
    main(["report", str(tmp_path)])
    assert [row["system"] for row in table(tmp_path, "systems")] == ["CITE, even", "again"]
    assert {row["mean"] for row in table(tmp_path, "concept_weights")} == {"0.25"}


@pytest.mark.parametrize(
    ("launcher", "settings", "count"),
    [
        ("joblib", ["hydra.launcher.n_jobs=2", "model.K=1,4"], 2),
        ("submitit_local", ["model.K=4"], 1),
    ],
)
def test_launchers(sweep, small, tmp_path, launcher, settings, count):
    jobs = [*small, *settings, "model.M=8", "seed=0", "run_dir=out"]
    done = script("train.py", "-m", f"hydra/launcher={launcher}", *jobs, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    names = sorted(path.parent.name for path in tmp_path.glob("out/*/metrics.json"))
    assert len(names) == count and all((sweep / name).is_dir() for name in names)


def test_a_preset_is_a_sweep(small, tmp_path):
    narrowed = ["seed=0", "model.M=8,16"]
    done = script("train.py", "study=table3", *small, *narrowed, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("runs/table3/*/metrics.json"))) == 2


@pytest.mark.parametrize("study", sorted(path.stem for path in PROJECT.glob("conf/study/*")))
def test_every_job_of_a_preset_is_valid(study):
    swept = yaml.safe_load((PROJECT / f"conf/study/{study}.yaml").read_text())
    jobs = [
        experiment(f"study={study}", f"{key}={value}")
        for key, values in swept["hydra"]["sweeper"]["params"].items()
        if key != "seed"
        for value in values.split(",")
    ]
    distinct = {repr((job.architecture, job.assignment, job.source)) for job in jobs}
    assert len(distinct) >= len(jobs) - 1 > 0  # two lists may both hold the default


def test_runs_on_other_data_are_no_seeds_of_one_row(trained, tmp_path, capsys):
    for name in "abc":
        path = shutil.copytree(trained[1], tmp_path / name) / "model/config.json"
    config = json.loads(path.read_text())
    config["training"]["data"] = config["training"]["data"][::-1]
    path.write_text(json.dumps(config))
    main(["report", str(tmp_path), "--json"])
    assert sorted(row["seeds"] for row in json.loads(capsys.readouterr().out)["systems"]) == [1, 2]
