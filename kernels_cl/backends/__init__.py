"""One folder for each way to compute matmuls and attention."""
