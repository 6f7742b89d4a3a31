"""Finds the sentence that best answers a question, with MiniLM on an OpenCL device.

pip install huggingface_hub tokenizers
"""

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxruntime_ep_opencl as opencl

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
if hasattr(tokenizer, "compile"):  # tokenizers 1 and later
    tokenizer = tokenizer.compile()
session = ort.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"), opencl.session_options())


def embed(sentences: list[str]) -> np.ndarray:
    encodings = tokenizer.encode_batch(sentences)
    longest = max(sum(encoding.attention_mask) for encoding in encodings)  # the file pads to 128
    ids = np.array([encoding.ids[:longest] for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask[:longest] for encoding in encodings], np.int64)
    (tokens,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


answers = ["Bake it for forty minutes.", "The last train leaves at midnight.", "Water the fern twice a week."]
question = "How do I care for a houseplant?"
with opencl.trace() as counters:
    scores = embed(answers) @ embed([question])[0]
print(question, answers[scores.argmax()])
print(f"{counters.dispatches} kernels ran on the device")
