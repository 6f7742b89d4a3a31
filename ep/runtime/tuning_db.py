"""The tiles that `ort-opencl tune` found fastest on a device. Its cache holds them as names, never as code."""

import json
from collections.abc import Mapping
from dataclasses import replace

from onnxruntime_ep_opencl.common.disk_cache import cache_for
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_VERSION = 2
"""Of the stored keys. Raise it when a field of a problem or a tile changes its name or its meaning."""


def _key(profile: Profile) -> str:
    return f"tuned tiles of the profile {profile.name}, version {_VERSION}"


def tuned_profile(profile: Profile, options: Options, device: Device) -> Profile:
    stored = cache_for(device.listed.identity, options.cache_dir).read(_key(profile))
    return replace(profile, tuned=json.loads(stored)) if stored else profile


def store_winners(profile: Profile, options: Options, device: Device, winners: Mapping[str, str]) -> None:
    merged = {**tuned_profile(profile, options, device).tuned, **winners}
    cache_for(device.listed.identity, options.cache_dir).write(_key(profile), json.dumps(merged).encode())
