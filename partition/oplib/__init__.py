"""What the lowerings of operators share."""
