"""Graphs from torch.compile, by way of AOTAutograd."""
