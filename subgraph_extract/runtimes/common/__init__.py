"""What the runtimes share: their interface, and questions and passes for an ONNX graph."""
