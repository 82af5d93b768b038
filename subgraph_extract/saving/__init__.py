"""Checkpoints: reading them as people save them, and `save` and `load`."""
