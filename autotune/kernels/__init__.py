"""The kernel families: for each its pattern, its knobs and their defaults. Their CUDA is in templates/."""
