"""The tiles and layouts of loops without dots."""

import warploom as wl
from warploom.ir import ops
from warploom.kernels.gemm import gemm_kernel


def test_the_sum_of_a_split_product_spreads_over_the_chip():
    specs = [wl.spec(shape, "bfloat16") for shape in ((16, 8192), (8192, 4096), (16, 4096))]
    built = gemm_kernel.with_schedule(wl.Schedule().split(k=4)).compile(*specs, target="sm_90a")
    merge = built.stages.program("tile").body.find(ops.Parallel)[-1]
    assert [x.tile.elements for x in merge.body.find(ops.Load)] == [512] * 4
