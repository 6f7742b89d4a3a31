"""Index algebra and scalar expressions."""
