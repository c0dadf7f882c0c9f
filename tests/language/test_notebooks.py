"""Kernels whose source is in no file: in IPython's cells, at the prompt and after `-c`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import warploom as wl
from warploom.jit import emulation

IMPORTS = "import numpy as np\nimport warploom as wl\n"
HELPER = "def change(x):\n    return x + 1\n"
KERNEL = """\
@wl.kernel
def apply(x: wl.Tensor) -> None:
    for i in wl.parallel(x.shape[0]):
        x[i] = change(x[i]) * 2
"""
CALL = "x = np.arange(3.0); apply(x); x.tolist()"


@pytest.fixture
def cell(monkeypatch, tmp_path):
    """Runs a cell in a fresh shell, and gives its value."""
    module = pytest.importorskip("IPython.core.interactiveshell", reason="needs IPython")
    monkeypatch.setenv("WARPLOOM_EMULATE", "1")
    monkeypatch.setattr(emulation, "_announced", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shell = module.InteractiveShell.instance(ipython_dir=str(tmp_path), colors="nocolor")

    def run(text):
        outcome = shell.run_cell(text, store_history=True)
        outcome.raise_error()
        return outcome.result

    run(IMPORTS)
    run(HELPER)
    yield run
    shell.cleanup()
    module.InteractiveShell.clear_instance()


@pytest.mark.parametrize(
    "text",
    [
        KERNEL,
        f"\n\n%pwd\nπ = 'größe'  # Neither is ASCII.\n{KERNEL}",
        f"import asyncio\nawait asyncio.sleep(0)\n{KERNEL}",
        f"%%capture\n{KERNEL}",
        "".join(f"    {line}\r\n" for line in KERNEL.splitlines()),
    ],
    ids=["plain", "magic", "await", "captured", "pasted"],
)
def test_a_cell_defines_a_kernel(cell, text):
    cell(text)
    assert cell(CALL) == [2, 4, 6]


def test_a_timed_cell_may_call_a_kernel_but_not_define_one(cell):
    cell(KERNEL)
    assert cell(f"%%time\n{CALL}") == [2, 4, 6]
    with pytest.raises(wl.KernelError, match="define it in a cell of its own"):
        cell(f"%%time\n{KERNEL}{CALL}")


def test_an_edited_cell_takes_effect_and_the_old_kernel_stays(cell):
    cell(KERNEL)
    cell("old = apply")
    cell(KERNEL.replace("* 2", "* 3"))
    assert cell(CALL) == [3, 6, 9]
    cell(HELPER.replace("+ 1", "+ 2"))
    assert cell(CALL) == [6, 9, 12]
    assert cell(CALL.replace("apply", "old")) == [4, 6, 8]


def test_it_compiles_to_a_binary_and_shows_its_source(cell):
    cell(KERNEL)
    built = cell("apply.compile(wl.spec(64, 'float32'), target='sm_90a')")
    assert built.binary.startswith(b"\x7fELF")
    assert built.stages["source"] == KERNEL


def test_an_error_points_into_both_cells(cell, capsys):
    cell("def change(x):\n    return x + wl.sum(x, 0)")
    cell(KERNEL)
    with pytest.raises(wl.KernelError, match="expected an axis, not 0"):
        cell(CALL)
    shown = capsys.readouterr().out
    assert "    return x + wl.sum(x, 0)\n               ^\n" in shown
    assert "    x[i] = change(x[i]) * 2\n           ^\n" in shown


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="later versions keep some of this source")
@pytest.mark.parametrize("option", ["-c", "-i"])
def test_plain_python_keeps_no_source_and_the_error_says_so(option):
    program = "\n".join([IMPORTS, HELPER, KERNEL, CALL, ""])
    command = [sys.executable, option, *[program] * (option == "-c")]
    environment = os.environ | {"PYTHONPATH": str(Path(wl.__file__).parents[1])}
    done = subprocess.run(command, input=program, capture_output=True, text=True, env=environment)
    assert "KernelError: cannot find the source of apply" in done.stderr
    assert "put it in a file, or use IPython" in done.stderr
