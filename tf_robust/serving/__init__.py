"""Exports a classifier as a SavedModel for TensorFlow Serving, or as a LiteRT or ONNX file."""

from tf_robust.serving.exporting import write

__all__ = ["write"]
