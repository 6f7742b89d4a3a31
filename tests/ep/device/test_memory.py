import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.device import copies
from onnxruntime_ep_opencl.device.memory import DeviceBuffer, DeviceTensor
from support.helpers import device_session, parse_model, random_array, run_python
from support.marks import needs_fork

LARGE_COPY = """
    import os, sys, time
    from support.helpers import *
    from onnxruntime_ep_opencl.device import contexts, transfers

    contexts.Transfers = lambda queue, side, is_staged: transfers.Transfers(queue, side, True)

    def copy():
        x = random_array(1 << 20)
        np.testing.assert_array_equal(opencl.to_host(opencl.to_device(x)), x)
        from onnxruntime_ep_opencl.plugin import host_copies
        assert host_copies._copiers
"""


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize("count", [3, 700_001])
def test_copies_at_an_offset(device, request, is_staged, count):
    if is_staged:
        request.getfixturevalue("staged")
    buffer, values = DeviceBuffer(device, 8 * count), np.arange(2 * count, dtype=np.int32)
    halves = [DeviceTensor(buffer, 4 * count * half, (count,), values.dtype) for half in range(2)]
    result = np.empty_like(values)
    for half, part in zip(halves[::-1], np.split(values, 2)[::-1], strict=True):
        copies.write_into(half, part)
    for half, part in zip(halves, np.split(result, 2), strict=True):
        copies.read_into(part, half)
    np.testing.assert_array_equal(result, values)


def test_a_small_buffer_is_recycled_but_never_shared(device):
    before = opencl.device_bytes()
    first = DeviceBuffer(device, 1000, recycled=True)
    allocation = first.allocation
    first.release()
    assert opencl.device_bytes() <= before
    second, third = (DeviceBuffer(device, 900, recycled=True) for _ in range(2))
    assert second.allocation is allocation is not third.allocation


def test_large_copies_work_where_all_sessions_share_one_pool_of_threads():
    run_python(LARGE_COPY + "    ort.set_global_thread_pool_sizes(2, 1)\n    copy()")


def test_kernels_that_take_addresses_use_tiny_tensors_in_pinned_memory(device):
    if not device.profile.takes_addresses:
        pytest.skip("this device's kernels take buffers")
    model = parse_model("g (int64[N] at) => (float[N] y) { y = Gather(table, at) }", {"table": random_array(100)})
    session, random = device_session(model), np.random.default_rng(0)
    for count in (3, 512, 513, 1024, 1025, 3):  # to and fro across the limit, for the input and for the output
        at = random.integers(100, size=count)
        with pytest.raises(Exception, match="out of"):
            session.run(None, {"at": at + 100})
        np.testing.assert_array_equal(session.run(None, {"at": at})[0], random_array(100)[at])


@needs_fork
def test_a_child_forked_beside_the_copying_threads_can_exit():
    script = """
        import os, sys, time
        import onnxruntime_ep_opencl as opencl
        from onnxruntime_ep_opencl.plugin import host_copies

        opencl.register()
        host_copies._create(spins=True)
        time.sleep(0.2)  # its threads go to sleep
        if not (child := os.fork()):
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(script, timeout=60)
