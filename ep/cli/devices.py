"""`ort-opencl devices`."""

from typing import Any

from onnxruntime_ep_opencl.cli.output import say, show_json, show_table, size_text
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.device.device import DeviceError, ListedDevice
from onnxruntime_ep_opencl.device.devices import list_devices, open_device


def _describe(listed: ListedDevice) -> dict[str, Any]:
    profile = fault = None
    try:
        profile = open_device(str(listed.index)).profile.name
    except DeviceError as error:
        fault = error.faults[0] if error.faults else str(error)
    return {
        "index": listed.index,
        "name": listed.info.name,
        "kind": listed.kind,
        "driver": listed.driver,
        "compute_units": listed.info.compute_units,
        "memory_bytes": listed.info.memory_bytes,
        "profile": profile,
        "fault": fault,
    }


def show_devices(as_json: bool) -> None:
    listing = list_devices()
    rows = [_describe(listed) for listed in listing.devices]
    for fault in listing.faults if rows else ():  # with no device, they are part of the error
        say(f"warning: {fault}", stderr=True)
    if rows and not as_json:
        _show_rows(rows)
    chosen = open_device(Options.resolve().device).listed
    if as_json:
        show_json([row | {"default": row["index"] == chosen.index} for row in rows])
    else:
        say(f"Sessions use device {chosen.index}, {chosen.info.name}, unless the option `device` names another.")


def _show_rows(rows: list[dict[str, Any]]) -> None:
    cells = [
        [
            *(row[key] for key in ("index", "name", "kind", "driver", "compute_units")),
            size_text(row["memory_bytes"]),
            f"does not work: {row['fault']}" if row["fault"] else f"works, with the profile {row['profile']}",
        ]
        for row in rows
    ]
    show_table([">", "Device", "Kind", "Driver", ">Units", ">Memory", "State"], cells)
