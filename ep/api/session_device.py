"""Which device a session got."""

from dataclasses import dataclass

import onnxruntime as ort

from onnxruntime_ep_opencl.plugin.provider import IDENTIFY_KEY, identified, providers


@dataclass(frozen=True)
class SessionDevice:
    """As `ort-opencl devices` lists it."""

    index: int
    name: str
    kind: str
    """`gpu`, `cpu` or `accelerator`."""
    driver: str


def device_of(session: ort.InferenceSession) -> SessionDevice | None:
    """None if no node of the session runs on an OpenCL device."""
    session = getattr(getattr(session, "_opencl", None), "replacement", None) or session  # `adopt` may have moved it
    identified.address = 0
    session.set_ep_dynamic_options({IDENTIFY_KEY: "1"})
    provider = providers.get(identified.address)
    if provider is None or provider.device is None or not (provider.claims and provider.claims.has_subgraphs):
        return None
    listed = provider.device.listed
    return SessionDevice(listed.index, listed.info.name, listed.kind, listed.driver)
