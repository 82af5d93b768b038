"""The tape that every source is lowered to, and the layers and quantizers on it."""
