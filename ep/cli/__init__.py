"""The `ort-opencl` command."""
