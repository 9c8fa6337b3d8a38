"""Writes SavedModels that TensorFlow Serving can load."""

from tf_robust.serving.saved_model import export

__all__ = ["export"]
