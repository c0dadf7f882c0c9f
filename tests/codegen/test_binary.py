"""`build`: symbols, parameters, resources, line information and refusals."""

import json
import os
import re
import subprocess
import sys
from dataclasses import asdict

import pytest

from warploom.codegen import build, fingerprint, to_llvm
from warploom.errors import IRError, Location, ToolError
from warploom.ir import ops
from warploom.ir.rewrite import clone
from warploom.targets import TARGETS
from warploom.toolchain import disassemble

HOPPER = TARGETS["sm_90a"]
STORE = "store_shared(%shared, %thread)"


def test_parameters_come_in_order_of_first_use_and_in_their_own_width(kernel):
    names = ["flag", "half", "seven", "byte", "real"]
    body = "\n".join(f"store_shared(%thread, %{name})" for name in names)
    body += "\nstore_global(%x, %index, %real)"
    declared = "%x: tensor(f64, [?], [1], align=8), %real: f64, %byte: i8, %half: bf16, %flag: bool"
    ptx = build(kernel(body, declared, host="%seven = constant(7) : i32"), HOPPER).assembly
    assert re.findall(r"\t\.param \.(\w+)", ptx) == ["u8", "u16", "u8", "f64", "u64"]


def test_each_launch_is_a_kernel(kernel):
    program = kernel(STORE, launch="warps=2, shared_bytes=4096")
    program.body.ops.append(clone(program.body.ops[-1], {}))
    program.body.ops[-1].warps = 8
    binary = build(program, HOPPER)
    found = [json.loads(json.dumps(asdict(resources))) for resources in binary.kernels]
    assert [(k["name"], k["threads"], k["shared_bytes"], k["cluster"]) for k in found] == [
        ("example_0", 64, 4096, 1),
        ("example_1", 256, 4096, 1),
    ]
    assert all(0 < k["registers"] <= 32 for k in found)
    assert re.findall(r"\.reqntid (\d+)", binary.assembly) == ["64", "256"]
    assert build(program, HOPPER) == binary


def test_a_program_with_no_launch_has_no_kernels(kernel):
    program = kernel()
    program.body.ops.clear()
    assert build(program, HOPPER).kernels == ()


def test_spills_are_reported(kernel):
    body = """
        %offsets = iota(pattern=[[32, 512]]) : i32[i:32]
        %addresses = add(%thread, %offsets) : i32[i:32]
        %tile = load_shared(%addresses, vector=[i, 4]) : f32[i:128]
        barrier()
        store_shared(%addresses, %tile, vector=[i, 4])"""
    (resources,) = build(kernel(body, launch="warps=32"), HOPPER).kernels
    assert resources.registers <= 64
    assert min(resources.spill_bytes, resources.stack_bytes) > 0


def test_touching_an_accumulator_in_flight_is_noticed(kernel):
    body = """
        wgmma_fence([])
        %first = wgmma(f16, %descriptor, %descriptor) : f32[i:4]
        %touched = add(%first, %first) : f32[i:4]
        %second = wgmma(f16, %descriptor, %descriptor, accumulator=%touched) : f32[i:4]
        commit_group(matrix)
        %done = await([%second]) : f32[i:4]
        store_shared(%thread, %done, vector=[i, 4])"""
    assert "warpgroup.wait is injected" in " ".join(
        build(kernel(body, "%descriptor: u64"), HOPPER).notices
    )


def test_ignored_setmaxnreg_is_noticed(kernel):
    (notice,) = build(kernel(f"set_registers(dec, 24)\n{STORE}"), HOPPER).notices
    assert "setmaxnreg" in notice


@pytest.mark.parametrize("name", ["核", "<lambda>", "_", "3d", "", "WARP_SZ", "inlined_at", "A7"])
def test_any_name_gives_a_symbol(kernel, name):
    program = kernel(STORE)
    program.name = name
    binary = build(program, HOPPER)
    assert f".entry {binary.kernels[0].name}(" in binary.assembly


def test_lines_lead_back_through_helpers(kernel):
    program = kernel(f"{STORE}\nbarrier()")
    for item in (program, *program.body.walk()):
        item.location = Location("/src/kernel.py", 1)
    outer = Location("/src/outer.py", 20, 5, Location("/src/kernel.py", 70, 9))
    program.body.find(ops.StoreShared)[0].location = Location("/src/inner.py", 30, 5, outer)
    program.body.find(ops.Barrier)[0].location = Location("/src/kernel.py", 8, 10**6)
    sass = disassemble(build(program, HOPPER).image)
    assert '"/src/inner.py", line 30 inlined at "/src/outer.py", line 20' in sass
    assert '"/src/outer.py", line 20 inlined at "/src/kernel.py", line 70' in sass
    assert re.search(r'"/src/kernel.py", line 8\n.*BAR\.SYNC', sass)


@pytest.mark.parametrize(
    "path", ["/a b/ü核.py", 'say "hi".py', "C:\\new\\", "<stdin>", "a\nb", "", "\udcff", "a  //b:1"]
)
def test_any_path_will_do(kernel, path):
    program = kernel(STORE)
    program.location = Location(path, 1)
    store = program.body.find(ops.StoreShared)[0]
    store.location = Location(path, 3, 1, Location(f"{path}2", 2, 1))
    ptx = build(program, HOPPER).assembly
    assert re.search(r"\.loc\t\d 3 1, function_name \S+, inlined_at \d 2 1", ptx)


def test_tiles_are_refused(kernel):
    program = kernel()
    program.level = "tiles"
    with pytest.raises(IRError, match="at the tile level"):
        to_llvm(program, HOPPER)


@pytest.mark.parametrize(("function", "dtype"), [("log", "f32"), ("exp2", "f64"), ("neg", "f16")])
def test_unexpanded_math_is_refused(kernel, function, dtype):
    with pytest.raises(IRError, match=f"no instruction for `{function}`(?s:.*)expand-math"):
        to_llvm(kernel(f"%y = {function}(%x) : {dtype}", f"%x: {dtype}"), HOPPER)


def test_an_instruction_that_the_chip_lacks_is_an_error(kernel):
    with pytest.raises(ToolError, match=r"ptxas failed(?s:.*)sm_80"):
        build(kernel("commit_group(copy)"), TARGETS["sm_75"])


def test_the_fingerprint_follows_ptxas(monkeypatch):
    usual = fingerprint(HOPPER)
    monkeypatch.setenv("WARPLOOM_PTXAS", sys.executable)
    assert fingerprint(HOPPER) != usual


def test_the_fingerprint_loads_no_llvm():
    script = "import sys, warploom.codegen as c, warploom.targets as t\n"
    script += "c.fingerprint(t.get_target('sm_90a')); print('llvmlite' in sys.modules)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed == "False\n"


def test_a_loop_keeps_its_trips_and_loses_its_invariants(kernel):
    body = """
        %zero = constant(0) : i32
        %one = constant(1) : i32
        %four = constant(4) : i32
        for(%zero, %four, %one, [])
        body(%trip: i32) {
          %address = mul(%thread, %block) : i32
          store_shared(%address, %trip)
          barrier()
        }"""
    before, loop = build(kernel(body), HOPPER).assembly.split('.pragma "nounroll";')
    assert "mul.lo" in before
    assert (loop.count("mul.lo"), loop.count("st.shared")) == (0, 1)
