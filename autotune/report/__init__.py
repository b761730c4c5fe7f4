"""Results as JSON, as files and as a page."""
