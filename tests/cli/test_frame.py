import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import warploom as package
from warploom.cli import COMMANDS


def test_help_lists_the_commands_without_loading_the_compiler() -> None:
    environment = os.environ | {"PYTHONPATH": str(Path(package.__file__).parents[1])}
    command = [sys.executable, "-X", "importtime", "-m", "warploom", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert all(summary in finished.stdout for summary in COMMANDS.values())
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "warploom.cli" in imported
    assert not imported & {"numpy", "rich", "asyncio", "importlib.metadata", "torch"}
    ours = {name for name in imported if name.startswith("warploom.")}
    assert ours == {"warploom.cli", "warploom.cli.output", "warploom.errors"}


def test_the_version_is_the_projects(warploom) -> None:
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    assert warploom("--version")[:2] == (0, f"warploom {project['project']['version']}\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_takes_json(warploom, name: str) -> None:
    outcome = warploom(name, "--help")
    assert outcome.status == 0
    assert "--json" in outcome.out


@pytest.mark.parametrize(
    "line",
    [
        "frobnicate",
        "run",
        "run gemm --nonsense",
        "run gemm --gpu --emulate",
        "compile gemm",
        "compile gemm sm_80 --out made",
        "-- doctor",
    ],
)
def test_wrong_usage_exits_with_2(warploom, line: str) -> None:
    outcome = warploom(*line.split())
    assert outcome.status == 2
    assert "Usage: warploom" in outcome.err


def test_an_error_is_json_too(warploom, user_file) -> None:
    outcome = warploom("run", user_file({"import numpy": "import nompy"}), "--json")
    error = outcome.json["error"]
    assert (outcome.status, error["kind"], error["location"]["line"]) == (1, "KernelError", 1)
    assert error["message"] in outcome.err
