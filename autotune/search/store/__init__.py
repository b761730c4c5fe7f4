"""Studies, in a file or in a database."""
