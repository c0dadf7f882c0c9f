"""The stand-in driver of these tests also knows streams and graphs."""

import shutil
import subprocess
from pathlib import Path

import pytest

from warploom.toolchain.nvrtc import toolkit


@pytest.fixture(scope="session")
def _stand_in_library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-in driver needs a C compiler")
    source, library = Path(__file__).with_name("graphs.c"), tmp_path_factory.mktemp("c") / "cuda.so"
    flags = ["-shared", "-fPIC", "-std=gnu11", "-Wall", "-Werror", f"-I{toolkit() / 'include'}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True, timeout=120)
    return library
