"""Searches for a better placement: for a runtime, for an accuracy, or for a size."""
