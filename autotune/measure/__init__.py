"""Building, gating and timing kernels."""
