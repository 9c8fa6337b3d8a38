"""What a caller wants from a source of data, which every reader is told."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

SPLITS_VERSION = 2
"""How sources are read and split. A run records it, to find the same images again later."""

SPLIT_ORDER = ("train", "validation", "test")


@dataclasses.dataclass(frozen=True)
class Request:
    """How to read a source.

    Attributes:
        shape: Height, width and channels. The source decides those that are None.
        columns: For tables of labels, the column that plays each role.
        for_testing: Read only the split that evaluation uses.
        without_test: Skip the test split, since the caller has another.
        version: Version 1 reads folders and files as release 0.2.0 did.
        unreadable: If this is a list, files that cannot be read are noted in it and skipped.
    """

    shape: Sequence[int | None] = (None, None, None)
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    for_testing: bool = False
    without_test: bool = False
    version: int = SPLITS_VERSION
    unreadable: list[str] | None = None

    def wanted(self, present: Collection[str]) -> list[str]:
        """Which of the splits that are `present` to read."""
        names = [name for name in SPLIT_ORDER if name in present]
        if self.for_testing or "train" not in names:
            return names[-1:]
        return [name for name in names if not (self.without_test and name == "test")]

    def shape_for(self, natural: Sequence[int]) -> tuple[int, ...]:
        """The shape to deliver, for a source whose images have the shape `natural`."""
        return tuple(asked or own for asked, own in zip(self.shape, natural, strict=True))
