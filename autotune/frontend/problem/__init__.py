"""Problem file to Problem: reading, running and shrinking it."""
