"""Finds objects in a picture with a YOLO model as Ultralytics exports it (v8 and 11), and draws their boxes.

pip install pillow
python examples/object_detection.py yolo11n.onnx street.jpg boxes.png
"""

import argparse
import ast
from pathlib import Path

import numpy as np
import onnxruntime as ort
from PIL import Image, ImageDraw, ImageOps

import onnxruntime_ep_opencl as opencl

GREY = (114, 114, 114)


def suppress_overlaps(boxes: np.ndarray, scores: np.ndarray, classes: np.ndarray, most_overlap: float) -> list[int]:
    """Non-maximum suppression within each class. A box is left, top, right, bottom."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    kept, pending = [], np.argsort(-scores)
    while pending.size:
        best, pending = pending[0], pending[1:]
        kept.append(best)
        sides = np.minimum(boxes[pending, 2:], boxes[best, 2:]) - np.maximum(boxes[pending, :2], boxes[best, :2])
        shared = sides.clip(0).prod(axis=1)
        is_apart = shared <= most_overlap * (areas[pending] + areas[best] - shared)
        pending = pending[is_apart | (classes[pending] != classes[best])]
    return kept


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for name in ("model", "picture", "output"):
    parser.add_argument(name, type=Path)
parser.add_argument("--confidence", type=float, default=0.25)
arguments = parser.parse_args()
if arguments.output.exists():
    parser.error(f"{arguments.output} exists")

session = ort.InferenceSession(arguments.model, opencl.session_options())
names = ast.literal_eval(session.get_modelmeta().custom_metadata_map.get("names", "{}"))
(entry,) = session.get_inputs()
height, width = (size if isinstance(size, int) else 640 for size in entry.shape[2:])

picture = ImageOps.exif_transpose(Image.open(arguments.picture)).convert("RGB")
scale = min(width / picture.width, height / picture.height)
padded = ImageOps.pad(picture, (width, height), color=GREY, centering=(0, 0))
pixels = np.asarray(padded, np.float16 if "float16" in entry.type else np.float32).transpose(2, 0, 1)[None] / 255
with opencl.trace() as counters:
    rows = session.run(None, {entry.name: pixels})[0][0].T.astype(
        np.float32
    )  # centre, size, and a score for each class

rows = rows[rows[:, 4:].max(axis=1) >= arguments.confidence]
boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]) / scale
scores, classes = rows[:, 4:].max(axis=1), rows[:, 4:].argmax(axis=1)
canvas = ImageDraw.Draw(picture)
for found in suppress_overlaps(boxes, scores, classes, most_overlap=0.45):
    label, box = f"{names.get(classes[found], classes[found])} {scores[found]:.2f}", boxes[found].round().astype(int)
    canvas.rectangle(box.tolist(), outline="red", width=2)
    canvas.text((box[0] + 4, box[1] + 2), label, fill="red")
    print(label, "at", *box)
picture.save(arguments.output)
print(f"{counters.dispatches} kernels ran on the device")
