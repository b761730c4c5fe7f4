"""The correctness gate."""
