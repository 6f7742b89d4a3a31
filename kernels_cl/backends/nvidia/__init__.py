"""The back end for NVIDIA's tensor cores."""
