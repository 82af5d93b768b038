"""Measures models and modules against their source."""
