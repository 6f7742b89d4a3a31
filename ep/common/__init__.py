"""Options, counters and other plumbing."""
