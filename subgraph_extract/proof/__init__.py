"""Proves an ONNX file against its source: as it is written, and as a runtime runs it."""
