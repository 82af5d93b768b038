"""A float model and its quantized copy side by side: one replay, real runs, masks and meters."""
