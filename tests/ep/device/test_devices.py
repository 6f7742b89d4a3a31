import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pyopencl as cl
import pytest

from onnxruntime_ep_opencl.common.tracing import device_bytes
from onnxruntime_ep_opencl.device import devices, probe
from onnxruntime_ep_opencl.device.contexts import pool_of
from onnxruntime_ep_opencl.device.description import rank
from onnxruntime_ep_opencl.device.device import Device, DeviceError
from onnxruntime_ep_opencl.device.devices import open_device
from onnxruntime_ep_opencl.device.memory import DeviceBuffer
from onnxruntime_ep_opencl.kernels_cl.target.device_info import vendor_fields
from support.marks import needs_fork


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
    monkeypatch.setattr(probe, "_PROBE", "#error unknown target CPU")
    with pytest.raises(DeviceError, match=r"no OpenCL device can build.*unknown target CPU"):
        open_device(cache_dir=tmp_path)


def test_passing_over_a_better_device_gives_a_warning(device, monkeypatch):
    broken = replace(device.listed, index=99, info=replace(device.info, version=(1, 1)))
    listing = devices.Listing()
    listing.devices += [device.listed, broken]
    listing.ranks |= {device.listed.index: (0,), 99: (1,)}
    monkeypatch.setattr(devices, "_enumerate", lambda: listing)
    monkeypatch.setattr(devices, "_open", {})
    with pytest.warns(RuntimeWarning, match=r"a better device failed \(99: .*OpenCL 1\.1"):
        assert open_device().listed == device.listed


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


@needs_fork
def test_a_forked_child_gets_an_error_instead_of_hanging():
    code = """
import os
from onnxruntime_ep_opencl.device.device import DeviceError
from onnxruntime_ep_opencl.device.devices import open_device
from onnxruntime_ep_opencl.device.description import rank
from onnxruntime_ep_opencl.kernels_cl.target.device_info import vendor_fields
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


def test_a_driver_of_opencl_1_1_is_refused(tmp_path):
    listed = open_device().listed
    with pytest.raises(DeviceError, match=r"OpenCL 1\.1, and 1\.2 is needed"):
        probe.check_builds(Device(replace(listed, info=replace(listed.info, version=(1, 1)))), tmp_path)


def test_devices_rank_by_what_they_are_and_not_by_made_up_figures(device):
    def ranked(platform, name, kind, units, megahertz, is_integrated=True):
        platform, kind = SimpleNamespace(name=platform), getattr(cl.device_type, kind)
        handle = SimpleNamespace(platform=platform, name=name, extensions="", type=kind, max_clock_frequency=megahertz)
        fields = {"is_cpu": kind == cl.device_type.CPU, "compute_units": units, "has_unified_memory": is_integrated}
        fields |= {
            "vendor": "",
            "compute_capability": None,
            "extensions": frozenset(),
            **vendor_fields(handle, None, lambda _: ()),
        }
        return rank(replace(device.listed, handle=handle, info=replace(device.info, **fields)))

    best_first = [
        ranked("AMD Accelerated Parallel Processing", "gfx1100", "GPU", 48, 2400, is_integrated=False),
        ranked("AMD Accelerated Parallel Processing", "gfx1103", "GPU", 6, 2700),
        ranked("rusticl", "FD740", "GPU", 9999, 1),
        ranked("OpenCLOn12", "Radeon RX 7900", "GPU", 1, 12, is_integrated=False),
        ranked("Portable Computing Language", "cpu-znver4", "CPU", 16, 4000),
        ranked("rusticl", "llvmpipe (LLVM 19)", "GPU", 8, 300),
        ranked("Intel(R) FPGA Emulation Platform for OpenCL(TM)", "FPGA Emulation Device", "ACCELERATOR", 16, 4000),
    ]
    assert best_first == sorted(set(best_first), reverse=True)


def test_a_driver_that_cuts_loops_short_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(probe, "_PROBE", probe._PROBE.replace("n < sizes.at[2]", "n < 65535"))
    with pytest.raises(DeviceError, match="ends a loop after 65,535 turns"):
        probe.check_builds(open_device(), tmp_path)
