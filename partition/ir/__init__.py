"""The tensors that lowerings build."""
