"""The tiles that `ort-opencl tune` found fastest on a device. Its cache holds them as names, never as code."""

import json
from collections.abc import Mapping
from dataclasses import replace

from onnxruntime_ep_opencl.common.disk_cache import cache_for
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.kernels_cl.target.profiles import Profile


def _key(device: Device) -> str:
    return f"tuned tiles of the profile {device.profile.name}"


def tuned_profile(device: Device, options: Options) -> Profile:
    stored = cache_for(device.listed.identity, options.cache_dir).read(_key(device))
    return replace(device.profile, tuned=json.loads(stored)) if stored else device.profile


def store_winners(device: Device, options: Options, winners: Mapping[str, str]) -> None:
    merged = {**tuned_profile(device, options).tuned, **winners}
    cache_for(device.listed.identity, options.cache_dir).write(_key(device), json.dumps(merged).encode())
