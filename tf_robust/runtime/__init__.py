"""How work runs on this machine: its device, precision, compilation, batches and replicas."""

from tf_robust.runtime.choices import Runtime, current

__all__ = ["Runtime", "current"]
