"""Child processes and the devices that they use, here and on a Ray cluster."""
