"""The back end for any GPU."""
