"""Child processes on other machines. Ray places one nursery on each node and carries bytes, and does nothing else."""
