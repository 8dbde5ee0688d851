"""Two import paths that existing programs use."""
