"""Code that users bring: a template of their own, or a submission whose constants are tuned."""
