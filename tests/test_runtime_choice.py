"""Which runtime, image and version `start` takes. tests/containers has what needs an engine."""

import sys
from pathlib import Path

import pytest

import unimq
from unimq.testing import LocalServer, Options, runtime, start
from unimq.testing.containers import DockerServer
from unimq.testing.recipe import Recipe

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def no_engine(monkeypatch, tmp_path):
    monkeypatch.delenv("UNIMQ_RUNTIME")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")


def test_default_is_local_where_no_engine_answers():
    with start("redis") as server:
        assert isinstance(server, LocalServer)


def test_docker_that_was_asked_for_is_never_replaced(monkeypatch):
    monkeypatch.setenv("UNIMQ_RUNTIME", "docker")
    with pytest.raises(unimq.ConfigError, match="no Docker engine answers"):
        start("redis")
    with pytest.raises(unimq.Unsupported, match="credentials"):
        start("redis", credentials=("me", "secret"))


def test_argument_beats_the_variable_and_memory_runs_in_any_runtime(monkeypatch):
    monkeypatch.setenv("UNIMQ_RUNTIME", "docker")
    with start("redis", runtime="local") as server, start("memory") as memory:
        assert isinstance(server, LocalServer)
        assert memory.in_process


def test_without_testcontainers_docker_names_the_extra_and_the_default_is_local(monkeypatch):
    monkeypatch.delitem(sys.modules, "unimq.testing.containers")
    monkeypatch.setitem(sys.modules, "testcontainers.core.config", None)
    monkeypatch.delattr("unimq.testing.containers")
    with pytest.raises(unimq.ConfigError, match=r"unimq\[testing\]"):
        start("redis", runtime="docker")
    assert isinstance(runtime.choose("redis", Options(), None), LocalServer)


def test_adapter_without_a_container_recipe_runs_only_locally(monkeypatch):
    server, _, requirement = runtime.recipes()["redis"]
    monkeypatch.setattr(runtime, "recipes", lambda: {"other": (server, None, requirement)})
    with pytest.raises(unimq.Unsupported, match="no recipe for the docker runtime"):
        start("other", runtime="docker")
    assert isinstance(runtime.choose("other", Options(), None), LocalServer)


@pytest.mark.parametrize(
    ("options", "image"),
    [
        (Options(), "host:5000/maker/server:1"),
        (Options(version="2"), "host:5000/maker/server:2"),
        (Options(version="2", image="mine"), "mine"),
    ],
)
def test_version_replaces_the_tag_and_image_replaces_all(options, image):
    recipe = Recipe(image="host:5000/maker/server:1", url="", ports=[1], containers=lambda *_: [])
    assert DockerServer(options, recipe).image == image


@pytest.mark.parametrize("name", ["activemq", "rocketmq"])
def test_version_picks_the_jars(name, monkeypatch):
    def classpath(*coordinates):
        raise unimq.Unavailable(" ".join(coordinates))

    monkeypatch.setattr("unimq.testing.maven.classpath", classpath)
    monkeypatch.setenv(f"UNIMQ_{name.upper()}_VERSION", "5.0.7")
    with pytest.raises(unimq.Unavailable, match=f"{name}-broker:5.0.7"):
        start(name)


def test_version_that_cannot_be_fetched_is_not_ignored(monkeypatch):
    monkeypatch.setenv("UNIMQ_REDIS_VERSION", "6.2")
    with pytest.raises(unimq.ConfigError, match="first on PATH"):
        start("redis")


def test_compose_folder_is_what_the_recipes_give(python, tmp_path):
    def contents(folder):
        return {path.relative_to(folder): path.read_text() for path in folder.rglob("[!.]*.*")}

    assert python(ROOT / "scripts/write_compose.py", tmp_path).stderr == ""
    assert contents(ROOT / "compose") == contents(tmp_path), "run scripts/write_compose.py"


@pytest.mark.parametrize("name", ["rabbitmq", "activemq", "rocketmq", "redis"])
def test_docs_name_the_pinned_image(name):
    _, recipe, requirement = runtime.recipes()[name]
    assert f"`{runtime.load(recipe, requirement).image}`" in (ROOT / "docs/containers.md").read_text()
