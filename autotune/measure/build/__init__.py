"""Candidate to Build: compiling, in parallel and cached by content."""
