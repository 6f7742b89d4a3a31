"""A threaded web service for several models. It answers at once, on the CPU, while their kernels are built.

python examples/web_service.py first.onnx second.onnx --port 8000
curl localhost:8000/                                      # which device each model got
curl localhost:8000/first --data '{"x": [[1, 2, 3, 4]]}'  # inputs by name, and outputs likewise

It listens on this machine only, and has no authentication.
"""

import argparse
import json
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import onnxruntime_ep_opencl as opencl

LARGEST_REQUEST_BYTES = 64 << 20
sessions: dict[str, ort.InferenceSession] = {}


def predict(session: ort.InferenceSession, request: dict[str, list]) -> dict[str, list]:
    """Any number of threads may run one session at once."""
    feeds = {}
    for entry in session.get_inputs():
        element = onnx.TensorProto.DataType.Value(entry.type.removeprefix("tensor(").rstrip(")").upper())
        feeds[entry.name] = np.array(request[entry.name], onnx.helper.tensor_dtype_to_np_dtype(element))
    results = zip(session.get_outputs(), session.run(None, feeds), strict=True)
    return {entry.name: np.asarray(result).tolist() for entry, result in results}


class Handler(BaseHTTPRequestHandler):
    timeout = 60

    def do_GET(self) -> None:
        devices = {name: opencl.device_of(session) for name, session in sessions.items()}
        names = {name: device and device.name for name, device in devices.items()}
        self.answer(HTTPStatus.OK, {"devices": names, "building": not opencl.wait_for_builds(0)})

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > LARGEST_REQUEST_BYTES:
            return self.answer(HTTPStatus.BAD_REQUEST, {"error": "give a Content-Length of at most 64 MiB"})
        body, session = self.rfile.read(int(length)), sessions.get(unquote(self.path[1:]))
        if session is None:
            return self.answer(HTTPStatus.NOT_FOUND, {"error": f"the models are {', '.join(sessions)}"})
        try:
            self.answer(HTTPStatus.OK, predict(session, json.loads(body)))
        except (InvalidArgument, KeyError, OverflowError, TypeError, ValueError) as error:
            self.answer(HTTPStatus.BAD_REQUEST, {"error": f"{type(error).__name__}: {error}"})

    def answer(self, status: HTTPStatus, content: dict) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", help="each is served under its file's name")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free")
    arguments = parser.parse_args()
    for path in arguments.models:
        if path.stem in sessions:
            parser.error(f"two models are named {path.stem}")
        sessions[path.stem] = ort.InferenceSession(path, opencl.session_options(background_builds=True))
    with ThreadingHTTPServer(("127.0.0.1", arguments.port), Handler) as server, opencl.trace() as counters:
        print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
        with suppress(KeyboardInterrupt):
            server.serve_forever()
    print(f"{counters.dispatches} kernels ran on the device, and the CPU answered {counters.interim_runs} runs first")


if __name__ == "__main__":
    main()
