"""Writes ONNX files for a runtime, and proves them."""
