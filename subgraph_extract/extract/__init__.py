"""Modules from a tape, and the ways back into a model or a checkpoint."""
