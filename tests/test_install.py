import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from scripts import PROJECT
from test_commands import OWN_LINES

from cite.cli.main import main
from cite.cli.scripts import completed_arguments
from cite.errors import CiteError

USE_EVERY_DATA_FILE = """
import json, pathlib, cite
from cite.training.config import compose
from cite.matching.matcher import METHODS
from cite.matching.tagger import Tagger
home = pathlib.Path(cite.__file__).parent
cite.load()
assert compose("train", ["study=table1", "system=wider"]).values["model"]["layout"] == "wider"
assert Tagger().decompose("a dog").entities and METHODS["default"].fixed_texts()
print(json.dumps([str(home), [str(path.relative_to(home)) for path in home.rglob("*")]]))
"""


def call(*command, cwd, only=""):
    """`only` is how each line on standard error must start."""
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(line.startswith(only) for line in done.stderr.splitlines()), done.stderr
    return done.stdout


@pytest.mark.skipif(not (PROJECT / ".git").exists(), reason="needs a clone")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works_outside_the_checkout(source, tmp_path):
    copy, home, pip = tmp_path / "copy", tmp_path / "venv", [sys.executable, "-m", "pip"]
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=PROJECT)
    names = [name for name in listed.splitlines() if (PROJECT / name).exists()]
    for name in names:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PROJECT / name, copy / name)
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", copy, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
            call("git", *step, cwd=copy)
        target = f"git+{copy.as_uri()}"
    venv.create(home)
    call(*pip, "--python", home / "bin/python", "install", "--no-deps", target, cwd=tmp_path)
    shutil.rmtree(copy)
    # The dependencies are borrowed. A plain path does not bring the editable checkout along.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    place, files = json.loads(call(home / "bin/python", "-c", USE_EVERY_DATA_FILE, cwd=tmp_path))
    wanted = {name.removeprefix("cite/") for name in names if name.startswith(("cite/", "conf/"))}
    assert place.startswith(str(home)) and wanted <= set(files)
    if source == "wheel":
        tiny = ["dataset.train=8", "dataset.val=2", "dataset.test=2", "trainer.max_epochs=1"]
        # A new interpreter, in which no library may print as it is imported.
        trained = call(home / "bin/cite-train", *tiny, cwd=tmp_path, only=OWN_LINES)
        assert "Accuracy on test" in trained
        assert "index.html" in call(home / "bin/cite", "report", "runs", cwd=tmp_path)


@pytest.mark.parametrize(
    ("module", "extra", "arguments"),
    [
        ("gradio", "demo", "demo"),
        ("onnxscript", "onnx", "export out --onnx"),
        ("openai", "llm", "match PHOTO dog --llm any --llm-url http://127.0.0.1/v1"),
    ],
)
def test_a_missing_extra_names_its_install_command(
    module, extra, arguments, shapes_root, monkeypatch
):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setitem(sys.modules, module, None)
    photo = str(shapes_root / "flickr30k-images/test0.jpg")
    with pytest.raises(SystemExit, match=rf'pip install ".\[{extra}\]"'):
        main([photo if word == "PHOTO" else word for word in arguments.split()])


def test_a_missing_launcher_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "hydra_plugins.hydra_submitit_launcher", None)
    completed_arguments(["-m", "hydra/launcher=joblib"])
    with pytest.raises(CiteError, match=r'pip install ".\[submitit\]"'):
        completed_arguments(["-m", "hydra/launcher=submitit_slurm"])
