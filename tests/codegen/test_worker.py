"""The LLVM worker outlives errors, threads and forks."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from warploom.codegen import worker
from warploom.errors import ToolError

NVPTX = "nvptx64-nvidia-cuda", "sm_80", "+ptx80"


def compiled(name, body=""):
    return worker.compile_llvm(
        f"define ptx_kernel void @{name}(ptr %p) {{ {body} ret void }}", *NVPTX
    )[0]


def test_text_that_does_not_parse_is_an_error():
    with pytest.raises(ToolError, match="expected instruction opcode"):
        compiled("broken", "nonsense")
    assert ".entry next(" in compiled("next")


def test_a_fatal_error_carries_the_message_and_the_worker_restarts():
    body = "%x = load float, ptr %p\n%y = call float @llvm.sin(float %x)\nstore float %y, ptr %p\n"
    with pytest.raises(ToolError, match=r"LLVM failed for sm_80(?s:.*)sin"):
        compiled("fatal", body)
    assert ".entry next(" in compiled("next")


def test_texts_larger_than_a_pipe():
    assert compiled("long", "store volatile i32 1, ptr %p\n" * 5000).count("st.volatile") == 5000


def test_each_thread_gets_its_own_answer():
    worker.warm_up()
    names = [f"thread{number}" for number in range(24)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(compiled, names))
    assert all(f".entry {name}(" in ptx for name, ptx in zip(names, answers, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_processes_start_workers_of_their_own():
    def ask_repeatedly(name):
        assert all(f".entry {name}(" in compiled(name) for _ in range(20))

    compiled("before")
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=ask_repeatedly, args=(name,)) for name in ("one", "two")]
    for child in children:
        child.start()
    ask_repeatedly("parent")
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0]
    ask_repeatedly("after")
