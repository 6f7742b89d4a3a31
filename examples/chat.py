"""Chats with a language model through ONNX Runtime GenAI, on the OpenCL device. Each line that you type is a message.

pip install onnxruntime-genai torch transformers
python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o smollm2 \
    --extra_options hf_token=false
python examples/chat.py smollm2
"""

import argparse
import json
import operator
import sys
from itertools import takewhile

import onnxruntime_genai as og

import onnxruntime_ep_opencl as opencl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", help="written by ONNX Runtime GenAI's model builder")
parser.add_argument("--tokens", type=int, default=200, help="the longest answer")
arguments = parser.parse_args()

model = og.Model(opencl.genai_config(arguments.folder))
tokenizer, generator = og.Tokenizer(model), og.Generator(model, og.GeneratorParams(model))
messages: list[dict[str, str]] = []
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True))
    # What the cache already holds of the conversation is not computed again.
    known = len(list(takewhile(bool, map(operator.eq, prompt[:-1], generator.get_sequence(0)))))
    generator.rewind_to(known)
    generator.append_tokens(prompt[known:])
    stream, answer = tokenizer.create_stream(), ""
    for _ in range(arguments.tokens):
        generator.generate_next_token()
        if generator.is_done():
            break
        answer += (piece := stream.decode(generator.get_next_tokens()[0]))
        print(piece, end="", flush=True)
    print()
    messages.append({"role": "assistant", "content": answer})
