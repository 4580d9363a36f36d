"""The common products of cuBLAS, computed on the host."""
