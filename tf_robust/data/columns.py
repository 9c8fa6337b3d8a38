"""Decides which columns of a table hold the file, the label, the split and the group."""

import re
from collections.abc import Iterable, Mapping

import pandas as pd

from tf_robust.data.listing import SPLIT_NAMES
from tf_robust.ground.errors import InputError

SPLITS = SPLIT_NAMES | {"dev": "validation"}

# For each role, the names that suggest it. One in an earlier line wins over those in later ones.
_NAMES = {
    "file": [
        "file filename filepath path imagepath imagefile imagefilename",
        "image img imagename imageid",
    ],
    "label": [
        "label labels class classes classname classid classlabel labelname labelid target",
        "category choice",
    ],
    "split": ["split"],
    "group": ["group groupid", "patient patientid subjectid", "lesionid camera cameraid"],
}
_ZERO, _ONE = ("0", "", "false"), ("1", "true")
_TOO_MANY_TO_DIFFER = 20


class Columns:
    """The roles in one table, or in the tables of one dataset.

    Args:
        chosen: The user's choice of a column for some roles. An empty name means no column.
        name: What messages call the table.
    """

    def __init__(self, cells: pd.DataFrame, chosen: Mapping[str, str], name: str) -> None:
        if unknown := set(chosen) - set(_NAMES):
            raise InputError(f"--columns takes the roles {list(_NAMES)}, not {sorted(unknown)}.")
        self._cells, self._chosen, self._name = cells, chosen, name
        self._free = [column for column in cells if column not in chosen.values()]

    def file(self, fitting: list[str]) -> str | None:
        """The column of file names, out of those whose cells are `fitting` for it."""
        if "file" in self._chosen:
            return self._given("file")
        fitting = [column for column in fitting if column in self._free]
        if len(found := self._suggested("file", fitting) or fitting) > 1:
            raise self._ambiguous("file", found)
        return found[0] if found else None

    def split(self) -> str | None:
        if "split" in self._chosen:
            return self._given("split")
        found = self._suggested("split", self._free) or [
            column
            for column in self._free
            if (values := set(self._cells[column].str.lower()) - {""}) and values <= set(SPLITS)
        ]
        return self._only("split", found)

    def group(self) -> str | None:
        if "group" in self._chosen:
            return self._given("group")
        return self._only("group", self._suggested("group", self._free))

    def label(self) -> list[str]:
        """One column of labels, several one-hot columns, or none. Ask for this role last."""
        if (chosen := self._chosen.get("label")) is not None:
            names = [chosen] if chosen in self._cells else chosen.split("+")
            names = [self._present(name) for name in names if name]
            for name in names if len(names) > 1 else ():
                if others := self._besides_0_and_1(name):
                    raise InputError(
                        f"The one-hot column {name!r} of {self._name} has {min(others)!r}, where "
                        "only 0 and 1 may be."
                    )
            return names
        flags = [column for column in self._free if not self._besides_0_and_1(column)]
        if len(flags) == len(self._free) > 1 and ones(self._cells[flags]).sum(axis=1).max() == 1:
            return flags
        possible = [column for column in self._free if self._could_be_labels(column)]
        if found := self._suggested("label", self._free):
            return [str(self._only("label", found))]
        if len(flags) > 1 and set(possible) <= set(flags):
            return flags
        if len(possible) > 1:
            raise self._ambiguous("label", possible)
        return possible

    def _suggested(self, role: str, columns: list[str]) -> list[str]:
        for line in _NAMES[role]:
            if found := [column for column in columns if _plain(column) in line.split()]:
                return found
        return []

    def _only(self, role: str, found: list[str]) -> str | None:
        """The one column in `found`. Several will do if they say the same, as names and codes."""
        if not found:
            return None
        if (self._cells[found].nunique() != len(self._cells[found].drop_duplicates())).any():
            raise self._ambiguous(role, found)
        self._free = [column for column in self._free if column not in found]
        return found[0]

    def _given(self, role: str) -> str | None:
        return self._present(self._chosen[role]) if self._chosen[role] else None

    def _present(self, column: str) -> str:
        if column not in self._cells:
            raise InputError(
                f"{self._name} has no column {column!r}. Give --columns one of {list(self._cells)}."
            )
        return column

    def _besides_0_and_1(self, column: str) -> set[str]:
        return {cell for cell in self._cells[column].unique() if cell.lower() not in _ZERO + _ONE}

    def _could_be_labels(self, column: str) -> bool:
        """Labels repeat, where captions and serial numbers do not."""
        values = self._cells[column][self._cells[column] != ""]
        return len(values) > 0 and (len(values) < _TOO_MANY_TO_DIFFER or not values.is_unique)

    def _ambiguous(self, role: str, columns: Iterable[str]) -> InputError:
        first, *others = columns
        joined = ", or join the names of one-hot columns with +" if role == "label" else ""
        return InputError(
            f"It is unclear which column of {self._name} holds the {role}: {[first, *others]}. "
            f"Name it, as in --columns={role}={first}{joined}."
        )


def ones(cells: pd.DataFrame) -> pd.DataFrame:
    """Which cells of one-hot columns are set."""
    return cells.apply(lambda column: column.str.lower().isin(_ONE))


def suggests_role(cell: str, *roles: str) -> bool:
    """Whether `cell` is a usual name for a column of one of `roles`, or of any role."""
    return any(_plain(cell) in line.split() for role in roles or _NAMES for line in _NAMES[role])


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
