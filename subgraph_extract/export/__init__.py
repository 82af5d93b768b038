"""Writes modules and models in standard formats."""
