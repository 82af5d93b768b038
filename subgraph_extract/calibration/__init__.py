"""Finding where quantization hurts, and mending it."""
