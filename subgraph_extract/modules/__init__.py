"""The standalone modules that users get."""
