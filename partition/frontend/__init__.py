"""Lowers graphs, and decides which nodes run on the device."""
