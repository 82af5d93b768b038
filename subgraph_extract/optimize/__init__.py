"""The steps: each takes a workspace and a placement to a better placement."""
