import re
import textwrap
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parent.parent
FENCE = re.compile(
    r"^ *(?P<fence>`{3,})(?P<language>\w*).*\n(?P<code>(?:.*\n)*?) *(?P=fence) *$", re.MULTILINE
)
LINK = re.compile(r"\]\(<?([^)\s>]+)|^ *\[[^\]]+\]: +(\S+)", re.MULTILINE)

each_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name
)


@pytest.fixture
def run_blocks(run_until_sigterm):
    def run_blocks(page):
        text = page.read_text()
        # The padding makes a traceback give the page's own line numbers.
        blocks = [
            "\n" * text.count("\n", 0, block.start("code")) + textwrap.dedent(block["code"])
            for block in FENCE.finditer(text)
            if block["language"] == "python"
        ]
        code = f"""
namespace = dict(__name__="__main__")
for block in {blocks!r}:
    exec(compile(block, {str(page)!r}, "exec"), namespace)
"""
        return run_until_sigterm(code, UNIMQ_URL="memory://docs", UNIMQ_DEDUP_URL="memory://docs")

    return run_blocks


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ +(.*?) *$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for inline, reference in LINK.findall(re.sub(r"`[^`\n]*`", "", prose(page))):
        link = urlsplit(inline or reference)
        if link.scheme or link.netloc:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        has_anchor = link.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and link.fragment not in anchors(target)):
            broken.append(inline or reference)
    return broken


@each_page
def test_python_blocks_run(run_blocks, page):
    result = run_blocks(page)
    assert result.returncode == 0, result.stderr


@each_page
def test_relative_links_resolve(page):
    assert broken_links(page) == []


def test_blocks_share_names_and_go_on_after_run_until_one_fails(run_blocks, tmp_path):
    page = tmp_path / "page.md"
    blocks = ["import unimq", "unimq.connect().run()", "unimq.connect().run(); print('stopped')", "1 / 0"]
    page.write_text("```sh\nnot python\n```\n" + "".join(f"```python\n{code}\n```\n" for code in blocks))
    result = run_blocks(page)
    assert (result.returncode, result.stdout) == (1, "stopped\n")
    assert 'page.md", line 14' in result.stderr


def test_missing_files_and_headings_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`\n[1](page.md#a-b) [2](#c) [3](gone.md) [4](https://example.com) `x[0](y)`\n")
    assert broken_links(page) == ["#c", "gone.md"]
