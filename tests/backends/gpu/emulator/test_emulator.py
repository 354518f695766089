"""The emulator itself, on a few lines of PTX: each hazard that it should find, and the less obvious instructions."""

import numpy as np
import pytest

from tests.backends.gpu.emulator.block import Block
from tests.backends.gpu.emulator.memory import pointer_to

pytestmark = pytest.mark.emulator

# %mine and %theirs are shared words of this thread and of one in another warp. %out is the thread's global word.
KERNEL = """
.extern .shared .align 1024 .b8 smem[];
.entry example(.param .u64 words) {
    .reg .b32 %r<9>, d<8>;
    .reg .b32 %thread, %mine, %theirs, %x;
    .reg .b64 %base, %out;
    .reg .pred %first, %p;
    ld.param.b64 %base, [words];
    mov.b32 %thread, %tid.x;
    setp.eq.b32 %first, %thread, 0;
    mad.wide.u32 %out, %thread, 4, %base;
    mad.lo.u32 %mine, %thread, 4, smem;
    xor.b32 %theirs, %mine, 128;
    BODY
    ret;
}
"""
STORE, LOAD, BARRIER = "st.shared.b32 [%mine], %thread;", "ld.shared.b32 %x, [%theirs];", "bar.sync 0;"
FENCE = "fence.proxy.async;"
COPY = "@%first cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [smem], [%base], 512, [smem+2048];"
EXPECT = """@%first mbarrier.init.shared.b64 [smem+2048], 1;
    @%first mbarrier.arrive.expect_tx.shared.b64 _, [smem+2048], 512;"""
ARRIVED = "mbarrier.try_wait.parity.shared.b64 %p, [smem+2048], 0;"


def product(first=0):
    """Into four accumulators from `first` on, as a group of its own. Its right factor starts shared memory."""
    results = ", ".join(f"d{first + i}" for i in range(4))
    return f"""wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {{{results}}}, {{%r1, %r2, %r3, %r4}},
        0xC000001000000040, 0, 1, 1, 0; wgmma.commit_group.sync.aligned;"""


def wait(left=0):
    return f"wgmma.wait_group.sync.aligned {left};"


def run(*lines, blocks=1, **options):
    block = Block(KERNEL.replace("BODY", "\n".join(lines)), (blocks, 1, 1), 4096, [pointer_to(0)])
    return block.run_grid([np.zeros(512, np.uint8)], **options)


@pytest.mark.parametrize(
    ("hazard", "before", "remedy", "after"),
    [
        ("shared read after another warp's write", STORE, BARRIER, LOAD),
        ("shared write after another warp's read", LOAD, BARRIER, STORE),
        ("shared write after another warp's write", STORE, BARRIER, "st.shared.b32 [%theirs], %thread;"),
        ("no proxy fence", STORE + BARRIER, FENCE, product()),
        ("wgmma reads a write with no barrier", STORE + FENCE, BARRIER, product()),
        ("while wgmma reads it", product() + BARRIER, wait() + BARRIER, STORE),
        ("after another warp's read", product() + BARRIER + wait(), BARRIER, STORE),
        ("an accumulator is used", product(), wait(), "neg.f32 %x, d0;"),
        ("an accumulator is used", product() + "mov.b32 %x, d0;", wait(), "neg.f32 %x, %x;"),
        ("an accumulator is used", product() + product(4), wait(1), "neg.f32 %x, d0;"),
        ("an accumulator is used", product() + product(4) + wait(1), wait(), "neg.f32 %x, d4;"),
        ("a register is written while", product(), wait(), "not.b32 %r1, %thread;"),
        ("used before its wait", EXPECT + COPY, ARRIVED, LOAD),
        ("overwrites a buffer in use", EXPECT + LOAD, BARRIER, COPY),
        ("deadlock", EXPECT, COPY, ARRIVED),
    ],
    ids=lambda text: "ptx" if ";" in text else text,
)
@pytest.mark.parametrize("one_warp_at_a_time", [False, True])
def test_a_hazard_is_found_unless_its_remedy_comes_between(hazard, before, remedy, after, one_warp_at_a_time):
    assert not run(before, remedy, after, one_warp_at_a_time=one_warp_at_a_time).hazards
    found = run(before, after, one_warp_at_a_time=one_warp_at_a_time).hazards
    # A read that runs ahead of a write is found at the write.
    assert found and (one_warp_at_a_time or any(hazard in each.what for each in found))


@pytest.mark.parametrize(
    ("hazard", "line"),
    [
        ("misaligned shared", "ld.shared.b32 %x, [%mine+2];"),
        ("misaligned shared", "stmatrix.sync.aligned.m8n8.x1.shared.b16 [smem+8], {0};"),
        ("misaligned global", "ld.global.b32 %x, [%base+2];"),
        ("misaligned target", EXPECT + COPY.replace("[smem]", "[smem+4]")),
        ("shared address out of bounds", "ld.shared.b32 %x, [smem+4096];"),
        ("global address out of bounds", "ld.global.b32 %x, [%out+4];"),
        ("global address out of bounds", "ld.global.b32 %x, [%out+-4];"),
        ("different values to one shared", "st.shared.b32 [smem], %thread;"),
        ("different values to one global", "st.global.b32 [%base], %thread;"),
        ("two blocks write", "st.global.b32 [%out], 0;"),
        ("reads what another writes", "setp.eq.b32 %p, %ctaid.x, 0; @%p st.b32 [%out], 0; ld.b32 %x, [%out];"),
        ("reads what another writes", "setp.eq.b32 %p, %ctaid.x, 1; @%p st.b32 [%out], 0; ld.b32 %x, [%out];"),
        ("only part of a warp", "@%first shfl.sync.bfly.b32 %x, %thread, 1, 31, -1;"),
        ("never come", "@%first bra end; bar.sync 0; end:"),
    ],
    ids=lambda text: "ptx" if ";" in text else text,
)
def test_a_fault_is_found(hazard, line):
    assert any(hazard in each.what for each in run(line, blocks=2).hazards)


THREAD = np.arange(128)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("lop3.b32 %x, 0x1234, 0x000F000F, 0x43004300, 0xEA;", 0x43004304),
        ("prmt.b32 %x, 0x33221100, 0x77665584, 0xC573;", 0xFF557733),
        ("bfe.s32 %x, 0xA50, 8, 4;", -6),
        ("bfi.b32 %x, 0x15, 0xFFFF, 4, 4;", 0xFF5F),
        ("shf.l.wrap.b32 %x, 0x80000000, 1, 33;", 3),
        ("shr.s32 %x, -8, 40;", -1),
        ("div.s32 %x, -7, 2;", -3),
        ("mul.hi.s32 %x, -2, 0x40000000;", -1),
        ("fma.rn.bf16x2 %x, 0x40403F80, 0x40004000, 0xBF803F80;", 0x40A04040),  # (1, 3) * 2 + (1, -1)
        ("sub.f16x2 %x, 0x64056401, 0x64006400;", 0x45003C00),  # (1025, 1029) - 1024
        ("set.lt.u32.bf16x2 %x, 0x40403F80, 0x40004000;", 0xFFFF),
        ("cvt.rn.bf16x2.f32 %x, 0f3F800000, 0f40000000;", 0x3F804000),
        ("cvt.rn.f16x2.e4m3x2 %x, 0x7E38;", 0x5F003C00),  # 1 and 448
        ("cvt.rzi.s32.f32 %x, 0fFF800000;", -(2**31)),
        ("add.rm.f32 %x, 0f3F800000, 0fB0000000;", 0x3F7FFFFF),
        ("max.f32 %x, 0f7FC00000, 0f3F800000;", 0x3F800000),
        ("div.approx.f32 %x, 0f7F000000, 0f7F000000;", 0),  # the reciprocal underflows
        ("rcp.approx.ftz.f32 %x, 0f00400000;", 0x7F800000),
        ("rsqrt.approx.f32 %x, 0f40800000;", 0x3F000000),
        ("ex2.approx.ftz.f32 %x, 0fC3000000;", 0),
        ("shfl.sync.idx.b32 %x, %thread, 3, 0x101F, -1;", THREAD // 16 * 16 + 3),
        ("shfl.sync.up.b32 %x, %thread, 1, 0, -1;", THREAD - (THREAD % 32 > 0)),
        ("redux.sync.max.s32 %x, %thread, -1;", THREAD | 31),
        ("and.b32 %x, %thread, 16; shl.b32 %x, 0xFFFF, %x; redux.sync.min.u32 %x, %thread, %x;", THREAD & ~15),
        ("vote.sync.ballot.b32 %x, %first, -1;", THREAD < 32),
        ("mov.b32 %x, 0; again: add.s32 %x, %x, 1; setp.le.s32 %p, %x, %thread; @%p bra again;", THREAD + 1),
    ],
    ids=lambda each: each.split()[0] if isinstance(each, str) else "",
)
def test_an_instruction(line, expected):
    (words,), hazards, _ = run(line, "st.global.b32 [%out], %x;")
    assert not hazards
    np.testing.assert_array_equal(words.view(np.uint32), np.int64(expected) % 2**32)


@pytest.mark.parametrize(
    "line",
    ["atom.global.add.u32 %x, [%out], 1", "prmt.b32.f4e %x, 1, 2, 3", "mov.u32 %x, %clock", "ld.local.b32 %x, [0]"],
)
def test_an_unknown_instruction_is_an_error_that_quotes_it(line):
    with pytest.raises(NotImplementedError, check=lambda error: line in str(error)):
        run(line + ";")
