"""What a matmul or an attention computes, apart from how."""
