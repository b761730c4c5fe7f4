"""Child processes on other machines. Ray places one fork server on each node and only carries bytes."""
