"""What follows from an adapter's methods, a stranger's dedup store, and the names that the docs show."""

import pkgutil
import re
from dataclasses import replace
from pathlib import Path

import pytest
from defective_adapters import bare

import unimq
from unimq.adapter import adapters
from unimq.port import Connection, Deadline, NoteQueue

ROOT = Path(__file__).parent.parent

STORE = """
from unimq.dedup import StorePlugin
from unimq.dedup.memory import MemoryStore
from unimq.diagnostics import Finding

plugin = StorePlugin(
    schemes={"notebook": 0}, store="notebook:Notebook", requirement="", options={"pages": int}
)

class Notebook(MemoryStore):
    def finish(self, key, window):
        if self.endpoints[0].options["pages"]:
            super().finish(key, window)

    def checks(self):
        yield Finding("pages", "ok", "enough")
"""


def test_nine_methods_are_required():
    required = "open ping close declare send subscribe fetch ack wake"
    assert Connection.__abstractmethods__ == set(required.split())


def test_jobs_follow_from_the_methods_and_a_correction_cannot_claim_a_missing_one():
    assert (bare.implements, bare.jobs["delay"], bare.jobs["depth"]) == (set(), "unimq", "nobody")
    corrected = replace(bare, jobs={"delay": "broker", "delete": "broker"})
    assert (corrected.jobs["delay"], corrected.jobs["delete"]) == ("broker", "nobody")


@pytest.mark.parametrize(
    ("broker", "done_by"),
    [
        ("rabbitmq", "broker both broker broker both"),
        ("activemq", "broker unimq unimq nobody unimq"),
        ("rocketmq", "both both both broker unimq"),
    ],
)
def test_who_does_each_job_on_the_real_brokers(broker, done_by):
    jobs = ("redelivery", "delay", "depth", "delete", "key patterns")
    assert [adapters()[broker].jobs.get(job, "unimq") for job in jobs] == done_by.split()


def test_strangers_store_is_found_by_its_entry_point_and_judged_by_the_shipped_suite(python, tmp_path):
    def suite(url, *options):
        store_suite = ["--pyargs", "unimq_contract.test_dedup_store"]
        return python("-m", "pytest", *store_suite, f"--unimq-dedup-url={url}", *options)

    (tmp_path / "notebook.py").write_text(STORE)
    (metadata := tmp_path / "notebook-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: notebook\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[unimq.dedup_stores]\nnotebook = notebook:plugin\n")
    sound, forgetful = suite("notebook://a?pages=9"), suite("notebook://a?pages=0", "-k", "finished_key")
    assert sound.returncode == 0, sound.stdout
    assert re.search(r"FAILED \S*::test_a_finished_key_is_done", forgetful.stdout)
    urls = {"UNIMQ_URL": "memory://a", "UNIMQ_DEDUP_URL": "notebook://a?pages=9"}
    assert python("-m", "unimq.cli", "demo", "memory://a", **urls).returncode == 0
    assert "pages: enough" in python("-m", "unimq.cli", "doctor", **urls).stdout


def test_every_name_that_the_docs_show_exists():
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    modules = "|".join(module.name for module in pkgutil.iter_modules(unimq.__path__))
    names = set(re.findall(rf"\bunimq\.(?:(?:{modules})\b(?:\.\w+)*|[A-Z][a-z]\w+)", pages))
    assert {"unimq.port.Missing", "unimq.wire.pack"} <= names
    # The first release's docs showed this one.
    for name in (*names, "unimq.cli.findings.Finding"):
        assert pkgutil.resolve_name(name)


def test_the_package_has_few_modules_of_its_own():
    assert len(list(Path(unimq.__file__).parent.glob("*.py"))) <= 14


def test_note_from_a_consumer_that_was_cut_off_does_not_undo_a_later_update():
    class Listed(NoteQueue):
        def send(self, body):
            log.append(body)

        def fetch(self, timeout):
            fetched, self.at = list(enumerate(log))[self.at :], len(log)
            return [(body, place) for place, body in fetched if place not in acked]

        def ack(self, receipt):
            acked.add(receipt)

    def update(change):
        (queue := Listed(Deadline(30))).at = 0
        return queue.update(change)

    def add_b_as_a_arrives_late(text):
        log.append(b"6\nold a")
        return f"{text} b"

    log, acked = [b"5\nold"], set()
    assert update(add_b_as_a_arrives_late) == update(str) == "old a b"
    assert len(log) - len(acked) == 1
