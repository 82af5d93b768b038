"""Grids, and how each toolkit computes and stores a quantizer."""
