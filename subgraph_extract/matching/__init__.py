"""Finds layers and regions on a tape."""
