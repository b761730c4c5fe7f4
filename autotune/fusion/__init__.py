"""Covering a graph with stages."""
