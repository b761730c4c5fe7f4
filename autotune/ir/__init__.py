"""The graph of a model, its sizes and layouts, and its operations as loops."""
