"""Runs a model over the rows of an array with Ray Data, one actor for each OpenCL device.

pip install "ray[data]"
python examples/ray_batch_inference.py model.onnx rows.npy results.npy

On a cluster, start each machine with its number of devices, as in `ray start --resources '{"opencl": 2}'`, and set
RAY_ADDRESS. A machine's actors take its devices in the order of `ort-opencl devices`.
"""

import argparse
import os
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime as ort
import ray

import onnxruntime_ep_opencl as opencl


@ray.remote(num_cpus=0)
class DeviceDealer:
    """Ray knows how many devices a machine has, but not which one is whose."""

    def __init__(self) -> None:
        self.dealt: Counter[str] = Counter()

    def next_device(self, machine: str) -> int:
        devices = next(node["Resources"]["opencl"] for node in ray.nodes() if node["NodeID"] == machine)
        self.dealt[machine] += 1
        return (self.dealt[machine] - 1) % int(devices)


class Predictor:
    def __init__(self, model: ray.ObjectRef, dealer: DeviceDealer) -> None:
        device = ray.get(dealer.next_device.remote(ray.get_runtime_context().get_node_id()))
        self.session = ort.InferenceSession(ray.get(model), opencl.session_options(device=device, on_error="raise"))

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        with opencl.trace() as counters:
            results = self.session.run(None, {self.session.get_inputs()[0].name: batch["row"]})[0]
        launches = np.full(len(results), counters.dispatches / len(results))
        return {"index": batch["index"], "result": results, "launches": launches}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "rows", "results"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--devices", type=int, default=1, help="how many this machine has, without a cluster")
    arguments = parser.parse_args()
    if "RAY_ADDRESS" in os.environ:
        ray.init()
    else:
        ray.init(resources={"opencl": arguments.devices}, include_dashboard=False)

    items = [{"index": index, "row": row} for index, row in enumerate(np.load(arguments.rows))]
    predictions = ray.data.from_items(items).map_batches(
        Predictor,
        fn_constructor_args=(ray.put(arguments.model.read_bytes()), DeviceDealer.remote()),
        compute=ray.data.ActorPoolStrategy(size=int(ray.cluster_resources()["opencl"])),
        resources={"opencl": 1},
        batch_size=64,
    )
    rows = sorted(predictions.take_all(), key=lambda row: row["index"])
    np.save(arguments.results, np.stack([row["result"] for row in rows]))
    print(f"Wrote {len(rows)} results to {arguments.results}")
    print(f"{round(sum(row['launches'] for row in rows))} kernels ran on the device")


if __name__ == "__main__":
    main()
