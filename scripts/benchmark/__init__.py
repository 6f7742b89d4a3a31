"""Times this provider and its peers, host array to host array: `python -m scripts.benchmark --help`."""
