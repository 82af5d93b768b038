"""Calls that return a changed copy of a whole model."""
