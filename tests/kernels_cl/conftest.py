from dataclasses import replace

import pytest

from onnxruntime_ep_opencl.kernels_cl.profiles import profile_for


@pytest.fixture
def use_profile(device, monkeypatch):
    """Gives the device another profile. `tensor` is the real tensor cores where there are any, else their emulation."""

    def use(name, **changes):
        if name == "tensor":
            name = "nvidia" if device.profile.inline_ptx else "tensor-emulated"
        monkeypatch.setattr(device, "profile", replace(profile_for(device.info, name), **changes))
        return device.profile

    return use
