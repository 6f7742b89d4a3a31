"""Answers a question with a language model whose key-value cache never leaves the OpenCL device.

pip install tokenizers onnxruntime-genai torch transformers
python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o smollm2 \
    --extra_options hf_token=false
python examples/text_generation.py smollm2 "Why is the sky blue?"
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer

import onnxruntime_ep_opencl as opencl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path, help="written by ONNX Runtime GenAI's model builder")
parser.add_argument("question")
parser.add_argument("--tokens", type=int, default=100, help="the longest answer")
arguments = parser.parse_args()

config = json.loads((arguments.folder / "genai_config.json").read_text())["model"]
tokenizer = Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # transformers needs an older release
prompt = tokenizer.encode(f"<|im_start|>user\n{arguments.question}<|im_end|>\n<|im_start|>assistant\n").ids
session = ort.InferenceSession(arguments.folder / "model.onnx", opencl.session_options(device_tensors=True))

# Each cache is bound as both the past and the present, so GroupQueryAttention extends it in place.
binding, decoder = session.io_binding(), config["decoder"]
binding.bind_output("logits")
shape = (1, decoder["num_key_value_heads"], len(prompt) + arguments.tokens, decoder["head_size"])
for present in (output.name for output in session.get_outputs() if output.name.startswith("present")):
    cache = opencl.to_device(np.zeros(shape, np.float32))
    binding.bind_ortvalue_input(present.replace("present", "past_key_values"), cache)
    binding.bind_ortvalue_output(present, cache)

answer: list[int] = []
with opencl.trace() as counters:
    while len(answer) < arguments.tokens:
        binding.bind_cpu_input("input_ids", np.array([answer[-1:] or prompt], np.int64))
        binding.bind_cpu_input("attention_mask", np.ones((1, len(prompt) + len(answer)), np.int64))
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        token = int(binding.get_outputs_as_ortvaluevector()[0].numpy()[0, -1].argmax())
        if np.isin(token, config["eos_token_id"]):
            break
        answer.append(token)
print(tokenizer.decode(answer))
print(f"{counters.dispatches} kernels ran on the device, and {counters.downloads} tensors came back from it")
