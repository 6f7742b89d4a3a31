"""Finding OpenCL devices, and choosing one that works."""

import itertools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import pyopencl as cl

from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.signal_handlers import signal_handlers_kept
from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.contexts import pool_of
from onnxruntime_ep_opencl.device.description import Rank, describe, rank
from onnxruntime_ep_opencl.device.device import Device, DeviceError, ListedDevice, refuse_after_fork
from onnxruntime_ep_opencl.device.probe import check_builds

INSTALL_A_DRIVER = (
    "Install your GPU's OpenCL driver, or one for the CPU such as PoCL (`apt install pocl-opencl-icd`); "
    "`ort-opencl devices` shows what is found."
)


_lock = threading.RLock()
_open: dict[tuple[int, str | None], Device] = {}


@dataclass
class Listing:
    devices: list[ListedDevice] = field(default_factory=list)
    ranks: dict[int, Rank] = field(default_factory=dict)
    """By index. The highest is the best."""
    faults: list[str] = field(default_factory=list)
    """Why drivers or devices are missing from it."""

    @contextmanager
    def noting_faults_of(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.faults.append(f"{subject} does not answer: {_summary(error)}")


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def list_devices() -> Listing:
    """Every device of every driver. A child forked after this call cannot use OpenCL."""
    refuse_after_fork()
    with _lock:
        return _enumerate()


def open_device(selector: str | None = None, cache_dir: Path | None = None) -> Device:
    """The best working device that `selector` allows: an index, `gpu`, `cpu`, or part of a name."""
    listing = list_devices()
    candidates = _matching(listing, selector)
    profile_name = os.environ.get("ORT_OPENCL_PROFILE") or None
    faults = {}
    with _lock:
        for listed in sorted(candidates, key=lambda listed: listing.ranks[listed.index], reverse=True):
            device = _open.get((listed.index, profile_name))
            try:
                if device and not device.current().closed:
                    return device.current()
                with signal_handlers_kept():
                    device = Device(listed, profile_name)
                    check_builds(device, cache_dir or Options.resolve().cache_dir)
                    pool_of(device)
            except (cl.Error, RuntimeError, MemoryError, UnicodeError) as error:
                faults[str(listed)] = _summary(error)
                continue
            _open[listed.index, profile_name] = device
            if faults:
                warnings.warn(
                    f"{listed} is used, because a better device failed ({_causes(faults)})", RuntimeWarning, 2
                )
            return device
    message = f"no OpenCL device can build and run a kernel ({_causes(faults)}). {INSTALL_A_DRIVER}"
    raise DeviceError(message, [*faults.values()])


def _causes(faults: dict[str, str]) -> str:
    return "; ".join(f"{name}: {fault}" for name, fault in faults.items())


@cache
@signal_handlers_kept()
def _enumerate() -> Listing:
    """A driver or a device that fails to answer is noted, and hides no other."""
    listing = Listing()
    platforms: Sequence[cl.Platform] = ()
    with listing.noting_faults_of("the OpenCL loader"):
        driver.load_drivers()
        platforms = _or_empty(cl.get_platforms)
    indices = itertools.count()
    for platform_place, platform in enumerate(platforms):
        with listing.noting_faults_of(f"driver {platform_place}"):
            for place, handle in enumerate(_or_empty(platform.get_devices)):
                with listing.noting_faults_of(f"device {(index := next(indices))}"):
                    release = f"{platform.name.strip()} {handle.driver_version.strip()}"
                    identity = "\n".join([platform.version, release, handle.name, handle.version])
                    listed = ListedDevice(index, (platform_place, place), handle, describe(handle), release, identity)
                    listing.ranks[index] = rank(listed)
                    listing.devices.append(listed)
    return listing


def _or_empty(query: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """OpenCL reports an empty list of platforms or devices as an error."""
    try:
        return query()
    except cl.Error as error:
        if error.code in (cl.status_code.DEVICE_NOT_FOUND, cl.status_code.PLATFORM_NOT_FOUND_KHR):
            return []
        raise


def _matching(listing: Listing, selector: str | None) -> list[ListedDevice]:
    devices, faults = listing.devices, "".join(f"; {fault}" for fault in listing.faults)
    if not devices:
        raise DeviceError(f"no OpenCL device was found{faults}. {INSTALL_A_DRIVER}")
    wanted = (selector or "").strip().lower()
    if wanted.isdecimal():
        matches = [device for device in devices if str(device.index) == wanted]
    elif wanted in ("gpu", "cpu"):
        matches = [device for device in devices if device.kind == wanted]
    else:
        matches = [device for device in devices if wanted in f"{device.info.name}\n{device.driver}".lower()]
    if not matches:
        raise DeviceError(
            f"no OpenCL device matches device={selector!r}; give an index, 'gpu', 'cpu' or part of a name "
            f"from: {'; '.join(map(str, devices))}{faults}"
        )
    return matches


def _summary(error: Exception) -> str:
    """The line of a build log that names the cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line.strip() for line in lines if "error:" in line.lower()), lines[0])
