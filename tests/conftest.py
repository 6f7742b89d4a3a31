import os
import sys
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.device import contexts, scratch, transfers
from onnxruntime_ep_opencl.device.device import DeviceError
from onnxruntime_ep_opencl.device.devices import open_device
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.kernels_cl.target.instructions import sub_groups_of
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for
from onnxruntime_ep_opencl.partition.plan import planner
from support.installs import ROOT, uv

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # nothing above imports ONNX Runtime
os.environ.setdefault("OCLGRIND_BUILD_OPTIONS", "-Drestrict=")  # it cannot run the hints that inlining leaves
os.environ.setdefault("OCLGRIND_LOCAL_MEM_SIZE", str(1 << 20))  # emulated tensor cores exchange their operands there
if "OCLGRIND_DATA_RACES" in os.environ:  # after each launch, it clears a record for every byte of every buffer
    transfers.STAGING_BYTES = 2 << 20  # holds a piece of any tensor of up to 8 MiB
if etag_seconds := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # examples install httpcore2 2.19, which overflows at 25 days
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(etag_seconds), 86400))


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu_profile: forces a GPU's profile; set by conftest.py")


def pytest_itemcollected(item):
    if item.get_closest_marker("release"):
        item.add_marker("slow")
    case = item.callspec.params if hasattr(item, "callspec") else {}
    is_for_cpu = case.get("profile", "gpu") in ("cpu", None) or "lanes" in case
    # Intel's CPU runtime has sub-groups only with its vectoriser, which CI turns off for this marker.
    if "use_profile" in item.fixturenames and not is_for_cpu and "own_sub_groups" not in item.fixturenames:
        item.add_marker("gpu_profile")


@pytest.fixture(scope="session", autouse=True)
def _require_a_device():
    """Without a device the tests would prove nothing, so they fail."""
    try:
        open_device(Options.resolve().device)
    except DeviceError as error:
        pytest.exit(f"the tests need a working OpenCL device: {error}", returncode=1)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", ROOT, "--python", sys.executable, "--out-dir", folder)
    return next(folder.glob("*.whl"))


@pytest.fixture
def device():
    return open_device(Options.resolve().device)


@pytest.fixture
def use_profile(device, monkeypatch):
    """Gives the device another profile. `tensor` is the real tensor cores where there are any, else their emulation."""

    def use(name, **changes):
        if name == "cpu" and not device.listed.handle.type & cl.device_type.CPU:
            pytest.skip("a GPU has too little private memory for the CPU's kernels")
        if name == "tensor":
            name = "nvidia" if device.profile.inline_ptx else "tensor-emulated"
        monkeypatch.setattr(
            device, "profile", replace(profile_for(device.info, name), **{"calibrates": False} | changes)
        )
        return device.profile

    return use


@pytest.fixture
def own_sub_groups(device):
    width = (
        16 if device.info.is_cpu and 16 in device.info.sub_group_sizes else min(device.info.sub_group_sizes, default=0)
    )
    own = sub_groups_of(
        replace(device.info, sub_group_sizes=tuple(n for n in device.info.sub_group_sizes if n >= width))
    )
    if own.size == 1 or os.environ.get("CL_CONFIG_USE_VECTORIZER") == "False":  # which makes Intel's on a CPU
        pytest.skip("this device has no sub-groups of a known size")
    return own


@pytest.fixture
def pool(device, monkeypatch):
    """New sessions get execution contexts that no other test has used."""
    monkeypatch.setattr(device, "on_close", [])
    monkeypatch.setattr(device, "on_low_memory", [])
    monkeypatch.setitem(contexts._pools, device, pool := contexts.ContextPool(device))
    yield pool
    for context in pool.contexts:
        context.empty()


@pytest.fixture
def copied(monkeypatch):
    """Arrays are copied to the device and back, as for a GPU."""
    monkeypatch.setattr(Profile, "works_in_host_arrays", False)


@pytest.fixture
def staged(request, monkeypatch, copied):
    """Copies pass through pinned memory, as a GPU's do."""
    monkeypatch.setattr(contexts, "Transfers", lambda queue, side, is_staged: transfers.Transfers(queue, side, True))
    request.getfixturevalue("pool")


@pytest.fixture(autouse=True)
def _expose_overruns(request, monkeypatch):
    """Under Oclgrind, every tensor gets a buffer of its own with no room to spare, so that a stray access is seen."""
    if request.node.get_closest_marker("oclgrind"):
        monkeypatch.setattr(planner, "assign_slots", lambda kernels, buffers, *_: [[buffer] for buffer in buffers])
        monkeypatch.setattr(planner, "pooled", lambda kernels, weights, _: (kernels, weights))
        monkeypatch.setattr(scratch, "_HEADROOM", 1)


@pytest.fixture
def needs_float64(device):
    if not device.profile.has_double:
        pytest.skip("the device has no float64")


@pytest.fixture(autouse=True)
def _cases_of_float64_need_it(request):
    if hasattr(request.node, "callspec") and request.node.callspec.params.get("dtype") is np.float64:
        request.getfixturevalue("needs_float64")
