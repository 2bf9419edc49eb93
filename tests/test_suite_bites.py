"""The contract suite catches each defect of defective_adapters.py."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from defective_adapters import DEFECTS

pytestmark = pytest.mark.xdist_group("defects")

SELECTION = """
from defective_adapters import DEFECTS
from unimq.testing import inbox

def pytest_collection_modifyitems(items):
    wanted = {f"{d.caught_by}[{broker}-url]" for name, d in DEFECTS.items() for broker in (name, "sound")}
    items[:] = [item for item in items if item.name in wanted]

def pytest_runtest_setup(item):
    inbox.DEFAULT_TIMEOUT = 30 if "sound" in item.name else 2
"""


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    """What went wrong in each case of one run. The adapters are found as anyone's are."""
    folder = tmp_path_factory.mktemp("defects")
    brokers = ["sound", *DEFECTS]
    (metadata := folder / "defects-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: defects\nVersion: 1\n")
    points = "".join(f"{name} = defective_adapters:{name}\n" for name in brokers)
    (metadata / "entry_points.txt").write_text(f"[unimq.adapters]\n{points}")
    (folder / "selection.py").write_text(SELECTION)
    command = [sys.executable, "-m", "pytest", "--pyargs", "unimq_contract", "-pselection", "--tb=line"]
    done = subprocess.run(
        [*command, "--junit-xml=report.xml", *(f"--unimq-url={name}://broker" for name in brokers)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parent)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == pytest.ExitCode.TESTS_FAILED, done.stdout + done.stderr
    return {
        case.get("name"): [(each.tag, each.get("message")) for each in case if each.tag != "properties"]
        for case in ElementTree.parse(folder / "report.xml").iter("testcase")
    }


@pytest.mark.parametrize("defect", DEFECTS)
def test_defect_fails_a_test_that_passes_without_it(problems, defect):
    test = DEFECTS[defect].caught_by
    assert problems[f"{test}[sound-url]"] == []
    [(kind, message)] = problems[f"{test}[{defect}-url]"]
    assert kind == "failure"
    assert message.startswith(("AssertionError", "assert"))
