"""Puts edited layers and grids back into their model."""
