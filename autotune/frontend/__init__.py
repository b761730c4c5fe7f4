"""From what users hand over to a graph."""
