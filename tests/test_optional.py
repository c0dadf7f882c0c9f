"""Optional packages load only when asked for, and a missing one says how to install it."""

import os
import subprocess
import sys
from importlib import import_module, metadata
from pathlib import Path

import pytest

import warploom as wl
from warploom.cli import main


def test_a_kernel_runs_without_loading_them():
    program = (
        "import sys, numpy, warploom, warploom.kernels\n"
        "[getattr(warploom, name) for name in warploom.__all__]\n"
        "warploom.kernels.vecadd(numpy.ones(4), numpy.ones(4))\n"
        "print(sorted({'torch', 'triton', 'cupy', 'distributed', 'mlir'} & set(sys.modules)))"
    )
    environment = {"PYTHONPATH": str(Path(wl.__file__).parents[1]), "WARPLOOM_EMULATE": "1"}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


def test_operators_ask_for_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "warploom.pytorch", raising=False)
    with pytest.raises(ImportError, match="needs PyTorch: run `pip install torch`"):
        import_module("warploom.pytorch")


def test_the_benchmark_asks_for_triton(monkeypatch):
    pytest.importorskip("torch", reason="needs PyTorch")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(wl.ToolError, match="run `pip install triton`"):
        import_module("warploom.bench.peers").variants("triton", None)


def test_the_doctor_names_each_command(monkeypatch, capsys):
    installed = metadata.version

    def version(name):
        return installed(name if name in ("numpy", "ml-dtypes", "llvmlite") else f"no-{name}")

    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(SystemExit, match="0"):
        main(["doctor"])
    advice = capsys.readouterr().out
    for what in ("torch", "triton", "distributed", "'.[mlir]'"):
        assert f"`pip install {what}`" in advice
