"""Reading, checking, splitting and streaming images."""

from tf_robust.data.convert import conform
from tf_robust.data.copies import Seen
from tf_robust.data.datasets import as_pool
from tf_robust.data.mixing import mix
from tf_robust.data.pool import Pool
from tf_robust.data.request import SPLITS_VERSION
from tf_robust.data.sources import Source, load
from tf_robust.data.splits import Splits
from tf_robust.data.stream import Stream

__all__ = [
    "SPLITS_VERSION",
    "Pool",
    "Seen",
    "Source",
    "Splits",
    "Stream",
    "as_pool",
    "conform",
    "load",
    "mix",
]
