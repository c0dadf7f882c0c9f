"""Whatever the input, the assembler's only failure is an `AssemblyError`."""

import json
import os
import subprocess
import sys
from pathlib import Path

from warploom import sass
from warploom.toolchain import find_tool

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples/sass"


def test_damage_gives_no_other_error(branchy, tmp_path):
    for target in ("sm_80", "sm_120"):
        (tmp_path / f"{target}.cubin").write_bytes(branchy(target))
    listing = find_tool("nvdisasm").run("-hex", "-c", tmp_path / "sm_80.cubin").stdout
    (tmp_path / "listing.sass").write_text(f"!SetMasterParser nvidia\n{listing}")
    (tmp_path / "embedded.sass").write_text(sass.disassemble(branchy("sm_120")))
    samples = [EXAMPLES / f"{name}.sass" for name in ("fetch", "powers", "reverse")]
    samples += [*sorted(tmp_path.iterdir()), *sorted(HERE.glob("fermi/scale_table.*"))]
    finished = subprocess.run(
        [sys.executable, HERE / "fuzz.py", "1", "1200", *samples],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr[-2000:]
    outcomes = json.loads(finished.stdout)
    assert len(outcomes) == 4
    assert min(outcomes.values()) > 50
