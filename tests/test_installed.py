"""The wheel, installed away from this checkout, alone and then with a stranger's adapter."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from unimq_contract import results

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples/adapter"


@pytest.mark.timeout(600)
def test_wheel_works_alone_and_passes_the_suite_through_a_separate_adapter(tmp_path):
    ours = ("UNIMQ_", "PYTEST_", "PYTHON")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    environment["UNIMQ_DEAD_LETTERS"] = "3000"

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(*requirements):
        options = ["--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt"]
        run(sys.executable, "-m", "pip", "--python", bin / "python", "install", *options, *requirements)

    bin = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
    [wheel] = tmp_path.glob("*.whl")

    install(wheel)
    assert run(bin / "python", "-c", "import unimq; print(unimq.__file__)").startswith(str(bin.parent))
    assert not list(bin.glob("pytest"))
    run(bin / "unimq", "demo")

    install(f"{wheel}[testing]", "pytest-xdist", shutil.copytree(EXAMPLE, tmp_path / "adapter"))
    # The suite mostly waits, so more workers than cores still helps.
    options = ["--unimq-broker=sqlite", "--unimq-results=results.json", "-n3", "--strict-markers"]
    output = run(bin / "pytest", "--pyargs", "unimq_contract", *options)

    assert re.search(r"^pass +retry reaches only the failing group$", output, re.MULTILINE)
    assert "skipped" not in output
    saved = results.load(tmp_path / "results.json")
    assert len({result.test for result in saved if result.outcome == results.PASS}) >= 80
    lacking = {"note or update_note", "update_note", "give_back"}
    assert {result.note for result in saved} == {
        *(
            "",
            "this broker is not reached over a socket",
            "the adapter has no recipe for a replicated server",
        ),
        *(f"the adapter does not implement {methods}" for methods in lacking),
    }


def test_the_docs_show_every_file_of_the_example_adapter_as_it_is():
    page = (ROOT / "docs/adapters.md").read_text()
    shown = dict(re.findall(r"^`([\w/.]+)`:\n\n```\w+\n(.*?)^```$", page, re.MULTILINE | re.DOTALL))
    files = [EXAMPLE / "pyproject.toml", *EXAMPLE.glob("unimq_sqlite/*.py")]
    assert shown == {str(path.relative_to(EXAMPLE)): path.read_text() for path in files}
