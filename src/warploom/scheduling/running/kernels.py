"""The stock workloads' kernels, in PTX.

Each takes the address of its records and four 64-bit arguments, `%a` to `%d`. Thread 0 of each
block records its start, its end and its SM. None uses enough registers to limit its occupancy.
"""

from __future__ import annotations

from functools import cache

from warploom.codegen.nvidia import ptxas
from warploom.scheduling.actions import RECORD_BYTES

ARGUMENTS = 4
PLAIN_SHARED_BYTES = 48 * 1024
"""A kernel needs leave to use more. So that the others stay as they are, a twin gets that."""
WIDE = "_wide"

_FRAME = """
.visible .entry {name}(
    .param .u64 records, .param .u64 a, .param .u64 b, .param .u64 c, .param .u64 d)
{{
    .reg .pred %p, %first;
    .reg .u32 %x, %y, %z, %width, %height, %thread, %block;
    .reg .u64 %a, %b, %c, %d, %record, %start, %now, %i, %j, %k, %at;

    mov.u64 %start, %globaltimer;
    mov.u32 %x, %tid.x; mov.u32 %y, %tid.y; mov.u32 %z, %tid.z;
    mov.u32 %width, %ntid.x; mov.u32 %height, %ntid.y;
    mad.lo.u32 %thread, %z, %height, %y;
    mad.lo.u32 %thread, %thread, %width, %x;
    mov.u32 %x, %ctaid.x; mov.u32 %y, %ctaid.y; mov.u32 %z, %ctaid.z;
    mov.u32 %width, %nctaid.x; mov.u32 %height, %nctaid.y;
    mad.lo.u32 %block, %z, %height, %y;
    mad.lo.u32 %block, %block, %width, %x;
    ld.param.u64 %record, [records];
    mad.wide.u32 %record, %block, {record_bytes}, %record;
    setp.eq.u32 %first, %thread, 0;
    mov.u32 %x, %smid;
    cvt.u64.u32 %i, %x;
    @%first st.global.u64 [%record], %start;
    @%first st.global.u64 [%record+16], %i;
    ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; ld.param.u64 %c, [c]; ld.param.u64 %d, [d];
{body}
    mov.u64 %now, %globaltimer;
    @%first st.global.u64 [%record+8], %now;
    ret;
}}
"""

_SPIN = """
    // Wait for %a nanoseconds.
    add.u64 %a, %a, %start;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %p, %now, %a;
    @%p bra again;
"""

_COUNT = """
    // Add up the numbers below %a, and leave the sum at %b.
    mov.u64 %i, 0; mov.u64 %j, 0;
again:
    .pragma "nounroll";
    add.u64 %j, %j, %i;
    add.u64 %i, %i, 1;
    setp.lt.u64 %p, %i, %a;
    @%p bra again;
    st.global.u64 [%b], %j;
    bar.sync 0;
"""

_MANDELBROT = """
    // %a iterations for each pixel of the image at %b, whose side is %c. Escaped points go on.
    .reg .pred %escaped;
    .reg .f64 %cr, %ci, %zr, %zi, %rr, %ii, %scale;
    mov.u32 %x, %ntid.x; mov.u32 %y, %ntid.y; mov.u32 %z, %ntid.z;
    mul.lo.u32 %x, %x, %y; mul.lo.u32 %x, %x, %z;
    cvt.u64.u32 %k, %thread;
    mad.wide.u32 %k, %block, %x, %k;
    div.u64 %j, %k, %c; rem.u64 %i, %k, %c;
    setp.ge.u64 %p, %j, %c;
    @%p bra done;
    cvt.rn.f64.u64 %scale, %c; div.rn.f64 %scale, 4.0, %scale;
    cvt.rn.f64.u64 %cr, %i; fma.rn.f64 %cr, %cr, %scale, -2.0;
    cvt.rn.f64.u64 %ci, %j; fma.rn.f64 %ci, %ci, %scale, -2.0;
    mov.f64 %zr, 0.0; mov.f64 %zi, 0.0; mov.pred %escaped, 0; mov.u64 %i, 0;
again:
    mul.f64 %rr, %zr, %zr; mul.f64 %ii, %zi, %zi;
    add.f64 %scale, %rr, %ii;
    setp.gt.or.f64 %escaped, %scale, 4.0, %escaped;
    add.f64 %zr, %zr, %zr; fma.rn.f64 %zi, %zr, %zi, %ci;
    sub.f64 %zr, %rr, %ii; add.f64 %zr, %zr, %cr;
    add.u64 %i, %i, 1;
    setp.lt.u64 %p, %i, %a;
    @%p bra again;
    selp.u32 %x, 1, 0, %escaped;
    add.u64 %at, %b, %k;
    st.global.u8 [%at], %x;
done:
    bar.sync 0;
"""

_WALK = """
    // %a dependent loads round the ring at %b, of %c entries, each added to the word at %d.
    cvt.u64.u32 %j, %thread; rem.u64 %j, %j, %c; mov.u64 %i, 0;
again:
    mad.lo.u64 %at, %j, 8, %b;
    ld.global.u64 %j, [%at];
    ld.global.u64 %k, [%d]; add.u64 %k, %k, %j; st.global.u64 [%d], %k;
    add.u64 %i, %i, 1;
    setp.lt.u64 %p, %i, %a;
    @%p bra again;
    bar.sync 0;
"""

_MULTIPLY = """
    // The float32 matrices at %b and %c, of width %a, give the one at %d: a thread an element.
    .reg .u32 %row, %column;
    .reg .f32 %sum, %left, %right;
    mov.u32 %x, %ctaid.x; mov.u32 %y, %ntid.x; mov.u32 %z, %tid.x; mad.lo.u32 %column, %x, %y, %z;
    mov.u32 %x, %ctaid.y; mov.u32 %y, %ntid.y; mov.u32 %z, %tid.y; mad.lo.u32 %row, %x, %y, %z;
    cvt.u32.u64 %width, %a;
    max.u32 %x, %row, %column;
    setp.ge.u32 %p, %x, %width;
    @%p bra done;
    mul.wide.u32 %i, %row, %width;
    mad.lo.u64 %b, %i, 4, %b; mad.wide.u32 %c, %column, 4, %c;
    mad.lo.u64 %d, %i, 4, %d; mad.wide.u32 %d, %column, 4, %d;
    mov.f32 %sum, 0.0; mov.u32 %x, 0;
again:
    .pragma "nounroll";
    ld.global.f32 %left, [%b]; ld.global.f32 %right, [%c];
    fma.rn.f32 %sum, %left, %right, %sum;
    add.u64 %b, %b, 4; mad.wide.u32 %c, %width, 4, %c;
    add.u32 %x, %x, 1;
    setp.lt.u32 %p, %x, %width;
    @%p bra again;
    st.global.f32 [%d], %sum;
done:
    bar.sync 0;
"""

_BODIES = {
    "spin": _SPIN,
    f"spin{WIDE}": _SPIN,
    "count": _COUNT,
    f"count{WIDE}": _COUNT,
    "mandelbrot": _MANDELBROT,
    "walk": _WALK,
    "multiply": _MULTIPLY,
}


@cache
def assemble(architecture: str) -> ptxas.Assembled:
    header = ".version 8.0\n.target sm_75\n.address_size 64\n"
    entries = (
        _FRAME.format(name=name, body=body, record_bytes=RECORD_BYTES)
        for name, body in _BODIES.items()
    )
    return ptxas.assemble(header + "".join(entries), architecture)
