"""Showing results in a terminal, and as JSON."""
