"""OpenCL devices, their memory, and copies."""
