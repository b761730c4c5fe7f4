"""A user's template in place of a layer of a live model."""
