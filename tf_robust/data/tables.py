"""Reads tables of labels, such as Kaggle, Roboflow, Hugging Face and labelling tools give."""

import dataclasses
import decimal
import functools
import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from tf_robust.data import listing
from tf_robust.data.columns import SPLITS, Columns, ones
from tf_robust.data.finder import FileFinder
from tf_robust.data.listing import Listing
from tf_robust.data.table_files import Table, read_table
from tf_robust.ground.errors import InputError

_MISSING = ("", "-1", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "Unlabeled")
_PROBED_ROWS = 50

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LabelTable:
    """A table with a column that names images.

    Attributes:
        names: The cells of that column. `cells` has the other columns.
        split: The split that the table's name or folder speaks of, if any.
    """

    table: Table
    names: pd.Series
    cells: pd.DataFrame
    finder: FileFinder
    split: str | None


def open_table(path: Path, chosen: Mapping[str, str]) -> LabelTable | None:
    """The table in `path`, or None if none of its columns names images."""
    table, finder = read_table(path), FileFinder(path.parent)
    cells = table.cells[(table.cells != "").any(axis=1)]
    if not table.has_header:
        cells = _with_header(cells, finder)
    cells = _without_index(cells)
    fitting = [] if table.packed else _naming_files(cells, finder)
    if not (fitting or table.packed):
        return None
    if len(twice := cells.columns[cells.columns.duplicated()]):
        raise InputError(f"{path} has two columns called {twice[0]!r}. Rename one.")
    if not (column := table.packed or Columns(cells, chosen, str(path)).file(fitting)):
        return None
    # Other columns that name the files cannot be labels, unless they are numbers that happen to.
    again = [other for other in fitting if not cells[other].str.isdecimal().all()]
    others = cells.drop(columns=[column, *again])
    if path.name == listing.TINY_IMAGENET:
        others = others.iloc[:, :1]  # The rest are a box.
    split = listing.split_in(path.stem) or SPLITS.get(path.absolute().parent.name.lower())
    return LabelTable(table, cells[column], others, finder, split)


def list_tables(tables: Sequence[LabelTable], chosen: Mapping[str, str]) -> dict[str, Listing]:
    """The files that the tables of one dataset name, by split."""
    name = ", ".join(str(part.table.path) for part in tables)
    cells = pd.concat([part.cells for part in tables], ignore_index=True).fillna("")
    cells = cells.map(functools.cache(_whole_number))
    owners = [part for part in tables for _ in range(len(part.names))]
    columns = Columns(cells, chosen, name)
    split, group, label = columns.split(), columns.group(), columns.label()
    rows = pd.DataFrame({"file": [cell for part in tables for cell in part.names]})
    rows["label"], classes = _labels(cells[label], rows["file"], tables[0].table, name)
    rows["split"] = _splits(cells[split] if split else [""] * len(rows), owners, name)
    rows["group"] = (
        cells[group].map(lambda cell: "" if cell in _MISSING else _folded(cell)) if group else ""
    )
    rows["path"] = [
        Path(row.file) if part.table.packed else part.finder.find(row.file, row.split, row.label)
        for part, row in zip(owners, rows.itertuples(), strict=True)
    ]
    roles = {"labels": "+".join(label), "splits": split, "groups": group}
    used = [f"{role} from {column!r}" for role, column in roles.items() if column]
    _log.info("Reading %s, with %s.", name, ", ".join(used) or "no labels")

    def listed(part: pd.DataFrame) -> Listing:
        labelled = part["label"] != ""
        if labelled.any() and not labelled.all():
            _log.warning(
                "Leaving out %d rows of %s that have no label, such as that of %s.",
                *((~labelled).sum(), name, part["file"][~labelled].iloc[0]),
            )
            part = part[labelled]
        sources = {id(owners[row]): owners[row].table for row in part.index}
        return Listing(
            part["path"].tolist(),
            part["label"].tolist() if labelled.any() else None,
            part["group"].tolist() if group else None,
            classes,
            in_order=True,
            unpack=functools.partial(_unpack, list(sources.values())),
        )

    return {str(key): listed(part) for key, part in _checked(rows, name).groupby("split")}


def _with_header(cells: pd.DataFrame, finder: FileFinder) -> pd.DataFrame:
    """Names the columns after the header, or numbers them from 1 if there is none."""
    top = cells.head(_PROBED_ROWS).to_numpy().tolist()
    widths = [sum(map(bool, row)) for row in top]
    # A title above the table fills one cell.
    start = next((number for number, width in enumerate(widths) if width > 1), 0)
    if top and not _is_data(top[start], top[start + 1 :], finder):
        return cells.iloc[start + 1 :].set_axis(top[start], axis=1)
    return cells.iloc[start:].set_axis([str(n + 1) for n in range(cells.shape[1])], axis=1)


def _without_index(cells: pd.DataFrame) -> pd.DataFrame:
    """Drops nameless columns of row numbers, as pandas and R write, and numbers other such ones."""
    keep = [bool(name) or not all(map(str.isdecimal, filter(None, c))) for name, c in cells.items()]
    return cells.set_axis([name or str(n) for n, name in enumerate(cells, 1)], axis=1).loc[:, keep]


def _is_data(row: list[str], below: list[list[str]], finder: FileFinder) -> bool:
    """Whether `row` names a file in every column in which all the rows below it do."""
    naming = [all(map(finder.candidates, column)) for column in zip(*below, strict=True)]
    found = [bool(finder.candidates(cell)) for cell in row]
    return any(found) and all(here for here, there in zip(found, naming, strict=False) if there)


def _naming_files(cells: pd.DataFrame, finder: FileFinder) -> list[str]:
    """The columns that name the most different files. Names beat numbers that happen to fit."""
    probed = cells.iloc[:: max(len(cells) // _PROBED_ROWS, 1)]
    scores = {}
    for column, values in probed.items():
        if named := {cell for cell in values if cell and finder.candidates(cell)}:
            scores[str(column)] = (len(named), not all(map(str.isdecimal, named)))
    return [column for column, score in scores.items() if score == max(scores.values())]


def _labels(
    cells: pd.DataFrame, files: pd.Series, table: Table, name: str
) -> tuple[pd.Series, list[str] | None]:
    """Each row's class, or "" if it has none, and the order of the classes if they have one."""
    if cells.shape[1] == 0:
        return pd.Series("", files.index), None
    if cells.shape[1] > 1:
        marks = ones(cells.drop(columns=list(_MISSING), errors="ignore"))
        if (several := marks.sum(axis=1) > 1).any():
            raise InputError(
                f"{name} marks {files[several].iloc[0]} with several of the classes "
                f"{list(marks)}, and a classifier needs one. If some columns are not classes, "
                "name those that are, as in --columns=label=cat+dog."
            )
        return marks.idxmax(axis=1).where(marks.any(axis=1), ""), list(marks)
    column, values = next(cells.items())
    if set(values) - {""} != {"-1", "1"}:
        values = values.where(~values.isin(_MISSING), "")
    spellings: dict[str, str] = {}
    for value in map(listing.composed, values.unique()):
        if re.fullmatch(r"-?\d*[.,]\d+|\[.*\]|\{.*\}", value):
            raise InputError(
                f"The column {column!r} of {name} has {value}, which is not one class. Name the "
                "column of classes with --columns=label=NAME."
            )
        if (other := spellings.setdefault(_folded(value), value)) != value:
            raise InputError(f"{name} has the labels {other!r} and {value!r}. Spell them alike.")
    if (classes := table.class_names.get(str(column))) is None:
        return values, None
    named = values.map({"": ""} | {str(index): label for index, label in enumerate(classes)})
    if named.isna().any() or len(set(classes)) < len(classes):
        return values, None
    return named, classes


def _whole_number(cell: str) -> str:
    """`cell` in plain digits, if it is a whole number that a program wrote as 1.0 or 1E+00."""
    text = unicodedata.normalize("NFKC", cell)
    if re.fullmatch(r"-?\d+([.,]0{1,2}|\.0+|(\.\d+)?[eE]\+\d\d?|\.\d+[eE]\d\d?)", text):
        number = decimal.Decimal(text.replace(",", "."))
        return str(int(number)) if number == int(number) else cell
    return text if text.isdecimal() else cell


def _folded(name: str) -> str:
    """`name` without the differences that typing it twice may bring."""
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


def _splits(cells: Sequence[str], owners: list[LabelTable], name: str) -> list[str]:
    if unknown := {cell for cell in cells if cell and cell.lower() not in SPLITS}:
        raise InputError(
            f"{name} has the split {min(unknown)!r}. Write train, val or test, or ignore the "
            "column with --columns=split=."
        )
    return [
        SPLITS.get(cell.lower()) or part.split or "train"
        for cell, part in zip(cells, owners, strict=True)
    ]


def _checked(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    """`rows` once each, after checking that every file exists and has just one label."""
    labelled = rows["label"] != ""
    if (lost := rows["path"].isna() & (labelled | ~labelled.any())).any():
        raise InputError(
            f"{lost.sum():,} of the {len(rows):,} files that {name} names cannot be found, such as "
            f"{rows['file'][lost].iloc[0]!r}. Put them in its folder, or remove their rows."
        )
    rows = rows[rows["path"].notna()].drop_duplicates(["path", "label", "split", "group"])
    labels = rows[rows["label"] != ""].drop_duplicates(["path", "label"])
    if (twice := labels["path"].duplicated()).any():
        path = labels["path"][twice].iloc[0]
        raise InputError(
            f"{name} gives {path} the labels {labels['label'][labels['path'] == path].tolist()}, "
            "and a classifier needs one. Keep one row for each image."
        )
    return rows


def _unpack(tables: list[Table]) -> None:
    for table in tables:
        table.unpack()
