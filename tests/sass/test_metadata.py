"""What a cubin holds beside its code follows an edit, is carried by the text, or is asked for."""

import re
import struct

import numpy as np
import pytest

from warploom import elf, runtime, sass, toolchain
from warploom.runtime.cubins import launch_cubin
from warploom.sass.cubin.reader import Cubin
from warploom.sass.cubin.sites import SITE_LISTS
from warploom.toolchain import find_tool

BARRIER = """.entry k(.param .b64 out) {
    .shared .align 8 .b64 all; .reg .b64 %o, %state; .reg .pred %done;
    mbarrier.init.shared.b64 [all], 32; bar.sync 0;
    mbarrier.arrive.noComplete.shared.b64 %state, [all], 1;
    wait: mbarrier.test_wait.shared.b64 %done, [all], %state; @!%done bra wait;
    ld.param.b64 %o, [out]; st.global.b64 [%o], %state; ret; }"""
BOUNDED = """.entry k() .reqntid 64, 2 .explicitcluster .reqnctapercluster 2, 1, 1 { ret; }
    .entry j() .maxntid 96 .maxclusterrank 4 { ret; }"""
CLUSTERED = """.entry k(.param .b64 out) .explicitcluster .reqnctapercluster 2 {
    .reg .b64 %o; .reg .b32 %block, %rank; ld.param.b64 %o, [out];
    mov.u32 %block, %ctaid.x; mov.u32 %rank, %cluster_ctarank;
    mad.wide.u32 %o, %block, 4, %o; st.global.b32 [%o], %rank; ret; }"""
CALLER = """.global .b32 count; .extern .func (.param .b32 y) next(.param .b32 x);
    .visible .entry k() { .reg .b32 %x; ld.global.b32 %x, [count];
    { .param .b32 x; .param .b32 y; st.param.b32 [x], %x; call (y), next, (x);
      ld.param.b32 %x, [y]; } st.global.b32 [count], %x; ret; }"""
TENSOR_MEMORY = """.entry k() { .shared .b32 slot;
    tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [slot], 32; ret; }"""


def with_nops(source):
    return re.sub(r"\}$", "}\nNOP", source, flags=re.MULTILINE)


def listing_of(cubin, folder):
    (folder / "listed.cubin").write_bytes(cubin)
    return find_tool("nvdisasm").run("-hex", folder / "listed.cubin").stdout


def named_offsets(listing):
    """The offsets that nvdisasm takes the attributes to name."""
    places = dict(re.findall(r"(\.L_x_\d+):\s+(?=(?:\.L\S+\s+)*/\*(\w+)\*/)", listing))
    info = listing.partition("\t.section\t.nv.info.k")[2].partition("\t.section\t")[0]
    return sorted(int(places[name], 16) for name in re.findall(r"\.word\s+(\.L_x_\d+)@srel", info))


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90a", "sm_100a"])
def test_a_kernel_with_an_mbarrier_can_move(from_ptx, target):
    old = from_ptx(target, BARRIER)
    new = sass.assemble(with_nops(sass.disassemble(old))).cubin
    before, after = (
        [each.words for each in Cubin(cubin).originals["k"].attributes if each.code == 0x40]
        for cubin in (old, new)
    )
    assert after == [[word * 2 if n % 3 == 0 else word for n, word in enumerate(*before)]]


@pytest.mark.parametrize("code", SITE_LISTS, ids=hex)
@pytest.mark.sampled
def test_offsets_in_attributes_follow_their_instructions(kernel, code, tmp_path):
    file = elf.read(kernel("!Unroll 12\nPMTRIG 0x1 {stall=1}").cubin)
    words = [0x10 * n for n in range(1, 1 + SITE_LISTS[code].size + SITE_LISTS[code].start)]
    file.section(".nv.info.k").data = struct.pack(
        f"<BBH{len(words)}I", 4, code, 4 * len(words), *words
    )
    new = sass.assemble(with_nops(sass.disassemble(old := elf.write(file)))).cubin
    before, after = (named_offsets(listing_of(each, tmp_path)) for each in (old, new))
    if not after and not named_offsets(listing_of(kernel("NOP").cubin, tmp_path)):
        pytest.skip("this nvdisasm is too old to show which words are offsets")
    *after, _exit = after
    assert before
    assert after == [2 * offset for offset in before]


def test_a_relocated_return_address_follows_its_call(from_ptx):
    old = from_ptx("sm_80", CALLER, "-c")
    listing = toolchain.disassemble(sass.assemble(with_nops(sass.disassemble(old))).cubin)
    (label,) = set(re.findall(r"32@(?:lo|hi)\(\(k \+ (\S+)@srel", listing))
    assert re.search(rf"CALL\.ABS\.NOINC `\(next\).*\n.*NOP.*\n{label}:", listing)


def test_an_instruction_cannot_lose_its_relocation(from_ptx):
    source = sass.disassemble(from_ptx("sm_80", CALLER, "-c"))
    with pytest.raises(sass.AssemblyError, match="its instruction needs it for an address"):
        sass.assemble(re.sub(r"\.I_\w+: (?=CALL)(.*)", r"\1\nNOP", source))
    assert "`(next)" not in toolchain.disassemble(
        sass.assemble(re.sub(r"\.I_\w+: CALL.*", "", source)).cubin
    )


@pytest.mark.parametrize("syntax", ["asfermi", "nvidia"])
def test_text_alone_keeps_launch_attributes(from_ptx, syntax, tmp_path):
    old = from_ptx("sm_90a", BOUNDED)
    text = listing_of(old, tmp_path) if syntax == "nvidia" else sass.disassemble(old, embed=False)
    new = sass.assemble(text, syntax=syntax).cubin
    assert {each.name: each.attributes for each in sass.read_cubin(new)[1]} == {
        "k": {"REQNTID": (64, 2, 1), "EXPLICIT_CLUSTER": (), "CTA_PER_CLUSTER": (2, 1, 1)},
        "j": {"MAX_THREADS": (96, 1, 1), "MAX_CLUSTER_RANK": (4,)},
    }
    assert {"EIATTR_REQNTID", "EIATTR_EXPLICIT_CLUSTER"} <= set(listing_of(new, tmp_path).split())


@pytest.mark.gpu
def test_a_kernel_made_from_text_alone_runs_in_its_clusters(from_ptx):
    target = runtime.get_device().target
    if target.blocks_per_cluster == 1:
        pytest.skip("this GPU has no clusters")
    text = sass.disassemble(from_ptx(target.name, CLUSTERED), embed=False)
    ranks = np.full(4, -1, np.int32)
    launch_cubin(sass.assemble(text).cubin, "k", ranks, grid=4, block=1)
    assert ranks.tolist() == [0, 1, 0, 1]


def test_an_edit_changes_the_launch_attributes_that_it_gives(from_ptx, kernel):
    new = kernel("!Attribute REQNTID 256", base=from_ptx("sm_90a", BOUNDED)).cubin
    edited = Cubin(new).originals["k"]
    assert [each.words for each in edited.attributes if each.code == 0x10] == [[256, 1, 1]]
    assert edited.kernel.attributes["CTA_PER_CLUSTER"] == (2, 1, 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("!Attribute THREADS 1", "no attribute THREADS"),
        ("!Attribute REQNTID", "one to three sizes"),
        ("!Attribute EXPLICIT_CLUSTER 1", "no value"),
        ("!Needs luck", "no need luck"),
    ],
)
def test_bad_attributes_are_refused(kernel, line, message):
    with pytest.raises(sass.AssemblyError, match=message) as caught:
        kernel(line)
    assert caught.value.location.line == 2


@pytest.mark.parametrize(
    ("target", "module", "options", "message"),
    [
        ("sm_80", CALLER, ["-c"], "addresses of the variables"),
        ("sm_90a", ".visible .func f() { ret; }", ["-c"], "kernels that call it"),
        ("sm_100a", TENSOR_MEMORY, [], "driver reserves"),
        ("sm_90a", ".global .b32 n; .entry k() { st.global.b32 [n], 1; ret; }", [], "bank 4"),
    ],
)
def test_text_that_lacks_its_data_is_refused(from_ptx, target, module, options, message):
    cubin = from_ptx(target, module, *options)
    text = sass.disassemble(cubin, embed=False)
    with pytest.raises(sass.AssemblyError, match=message):
        sass.assemble(text)
    assert sass.assemble(text, base=cubin).cubin == cubin


NAMED = """!Constant2 0x20
!Constant int 0x0 first // as asfermi's library branch writes it
1, 2
!EndConstant
!Constant float 0x8
1.5
!EndConstant
!Constant mixed 0x10 last
F-1.3
!EndConstant
!Kernel k
!Param 256 1
MOV R1, %s;
EXIT;
!EndKernel"""


@pytest.mark.parametrize(
    ("target", "bits", "operand"),
    [("sm_20", 32, "c [0x2] [0x10]"), ("sm_21", 64, "c[0x2][0x10]"), ("sm_80", 64, "c[0x3][0x10]")],
)
def test_a_named_constant_gets_a_symbol(target, bits, operand):
    file = elf.read(sass.assemble(NAMED % operand, target, bits=bits).cubin)
    symbols = [
        each for each in elf.read_symbols(file, file.section(".symtab")) if each.info & 15 == 1
    ]
    assert [each[:3] for each in symbols] == [("first", 0, 8), ("last", 0x10, 0x10)]
    assert file.sections[symbols[0].section].data[:8] == struct.pack("<ii", 1, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("last", "first", "already has"),
        ("last", "k", "already has"),
        ("last", "5,", "cannot be a constant's name"),
        ("0x10 last", "0x20 last", "lies past"),
    ],
)
def test_bad_names_of_constants_are_refused(old, new, message):
    with pytest.raises(sass.AssemblyError, match=message):
        sass.assemble((NAMED % "R0").replace(old, new), "sm_20")


def test_an_edit_cannot_rename_constants():
    base = sass.assemble(NAMED % "R0", "sm_80").cubin
    assert sass.assemble(NAMED % "R2", base=base).cubin != base
    with pytest.raises(sass.AssemblyError, match="no constant other at 0x10"):
        sass.assemble((NAMED % "R0").replace("last", "other"), base=base)
