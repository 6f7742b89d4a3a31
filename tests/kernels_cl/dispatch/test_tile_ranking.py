import math
from dataclasses import replace

import pytest

from onnxruntime_ep_opencl.kernels_cl.dispatch.tile_ranking import cycles_of, variants_for_any_size
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Problem
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for


@pytest.mark.parametrize(("N", "K"), [(4096, 14336), (2048, 8192), (3072, 768)])
@pytest.mark.parametrize("name", ["gpu", "tensor-emulated"])
def test_a_number_of_rows_gets_the_variant_that_is_quickest_for_it(device, name, N, K):
    profile = profile_for(replace(device.info, compute_units=132), name)
    problem = Problem(1, 128, N, K, "fp16", 1, 2, True, True)
    variants = variants_for_any_size(problem, "M", 0, profile)

    def tile_for(rows):
        (tile,) = (v.tile for v in variants for low, high in v.spans if low < rows * N <= (high or math.inf))
        return tile

    assert len({tile_for(rows) for rows in (1, 257, 513, 100_000)}) > 1
    for rows in (96, 256, 384, 512, 640, 1024, 1536, 4096):
        cycles = {v.tile: cycles_of(v.tile, problem._replace(M=rows), profile) for v in variants}
        assert cycles[tile_for(rows)] == min(cycles.values())
