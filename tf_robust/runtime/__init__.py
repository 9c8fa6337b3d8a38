"""How work runs on this machine: its device, precision, compilation, batches and replicas."""

from tf_robust.runtime.choices import Runtime, current, true_float32

__all__ = ["Runtime", "current", "true_float32"]
