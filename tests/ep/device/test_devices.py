import os
import subprocess
import sys

import pyopencl as cl
import pytest

from onnxruntime_ep_opencl.common.tracing import device_bytes
from onnxruntime_ep_opencl.device import devices
from onnxruntime_ep_opencl.device.contexts import pool_of
from onnxruntime_ep_opencl.device.device import Device, DeviceError
from onnxruntime_ep_opencl.device.devices import open_device
from onnxruntime_ep_opencl.device.memory import DeviceBuffer


def test_every_selector_reaches_the_shared_device():
    device = open_device()
    for selector in (str(device.listed.index), device.listed.kind, device.info.name[1:].upper()):
        assert open_device(selector) is device


@pytest.mark.parametrize("selector", ["99", "-1", "no such device"])
def test_a_wrong_selector_lists_the_devices(selector):
    with pytest.raises(DeviceError, match="no OpenCL device matches") as error:
        open_device(selector)
    assert open_device().info.name in str(error.value)


def test_no_driver_gives_a_remedy(monkeypatch):
    monkeypatch.setattr(devices, "_enumerate", devices.Listing)
    with pytest.raises(DeviceError, match="pocl-opencl-icd"):
        open_device()


def test_a_device_that_builds_nothing_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_open", {})
    monkeypatch.setattr(devices, "_PROBE", "#error unknown target CPU")
    with pytest.raises(DeviceError, match=r"no OpenCL device can build.*unknown target CPU"):
        open_device(cache_dir=tmp_path)


def test_a_working_device_is_probed_once(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_open", {})
    first = open_device(cache_dir=tmp_path)
    first.close()
    monkeypatch.delattr(devices.cl, "Program")
    assert open_device(cache_dir=tmp_path) is not first


def test_closing_releases_only_its_own_buffers():
    kept = DeviceBuffer(open_device(), 1024)
    device = Device(open_device().listed)
    pool_of(device)
    buffer = DeviceBuffer(device, 4096)
    before, kept_by_a_plan = device_bytes(), buffer.allocation
    device.close()
    with pytest.raises(cl.Error, match="double-unref"):
        kept_by_a_plan.buffer.release()
    assert device_bytes() == before - buffer.nbytes
    assert kept.allocation.buffer.size == 1024
    with pytest.raises(DeviceError, match="retired"):
        DeviceBuffer(device, 64)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_instead_of_hanging():
    code = """
import os
from onnxruntime_ep_opencl.device.device import DeviceError
from onnxruntime_ep_opencl.device.devices import open_device
device = open_device()
if os.fork() == 0:
    for use in (device.check_usable, open_device):
        try:
            use()
        except DeviceError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).count("'spawn'") == 2
