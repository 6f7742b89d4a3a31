"""Devices, compilation, memory and the replay of plans."""
