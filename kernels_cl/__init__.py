"""Kernel generation: a description goes in, OpenCL C and launch geometry come out."""
