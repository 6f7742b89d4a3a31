"""The back end for CPU devices."""
