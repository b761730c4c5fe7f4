"""The text of kernels, and of the exports that hold them."""
