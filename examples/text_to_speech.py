"""Speaks a sentence into a WAV file. Piper hard-codes its providers, so `adopt` moves it to the device.

pip install piper-tts huggingface_hub
python examples/text_to_speech.py "Hello from an OpenCL device." hello.wav
"""

import argparse
import wave

from huggingface_hub import hf_hub_download
from piper import PiperVoice

import onnxruntime_ep_opencl as opencl

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text")
parser.add_argument("output", help="the WAV file to write")
arguments = parser.parse_args()

opencl.adopt()
voice = PiperVoice.load(hf_hub_download(REPOSITORY, VOICE), hf_hub_download(REPOSITORY, f"{VOICE}.json"))
with opencl.trace() as counters, wave.open(arguments.output, "wb") as audio:
    voice.synthesize_wav(arguments.text, audio)
    print(f"Wrote {audio.getnframes() / audio.getframerate():.1f} s of speech to {arguments.output}")
print(f"{counters.dispatches} kernels ran on the device")
