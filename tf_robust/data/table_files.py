"""Reads a table's cells as text, from CSV, TSV, JSON, JSON Lines or Parquet."""

import csv
import dataclasses
import io
import json
import shutil
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tf_robust.data import storage
from tf_robust.ground import files

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SNIFFED_LINES = 100


@dataclasses.dataclass(frozen=True)
class Table:
    """The cells of a file, as text without surrounding blanks. A missing value is empty.

    Attributes:
        has_header: The columns have their names. In a text file, they are still in some row.
        packed: The column that held the images themselves. It now names the files in the cache
            that `unpack` writes.
        class_names: The names of the classes, for those columns of class indices that have some.
    """

    path: Path
    cells: pd.DataFrame
    has_header: bool = True
    packed: str | None = None
    class_names: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def unpack(self) -> None:
        """Writes the images that the table holds into the cache, unless they are there already."""
        folder = _unpacked(self.path)
        if self.packed is None or _is_whole(folder):
            return
        shutil.rmtree(folder, ignore_errors=True)
        files.require_space(folder, self.path.stat().st_size, f"Unpacking {self.path}")
        with storage.reading(self.path), files.atomic(folder) as draft:
            draft.mkdir()
            batches = pq.ParquetFile(self.path).iter_batches(64, columns=[self.packed])
            for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
                content = cell["bytes"] if isinstance(cell, dict) else cell
                (draft / f"row {row}").write_bytes(content or b"")
            (draft / ".size").write_text(_size(draft))


def read_table(path: Path) -> Table:
    with storage.reading(path):
        suffix = path.suffix.lower()
        if suffix == ".parquet":
            return _read_parquet(path)
        match = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=1).best()
        if match is None:
            raise ValueError("it is not text. Save it as UTF-8.")
        text = str(match).strip("\ufeff\x1a\r\n")
        if suffix in (".json", ".jsonl"):
            options = {"lines": suffix == ".jsonl", "dtype": False, "convert_dates": False}
            return Table(path, _as_text(pd.read_json(io.StringIO(text, None), **options)))
        return Table(path, _as_text(_read_delimited(text, suffix)), has_header=False)


def _read_delimited(text: str, suffix: str) -> pd.DataFrame:
    lines = [line for line in text.splitlines() if line.strip()]
    # A title above the header has no delimiter, so the later lines choose it.
    sample = "\n".join(lines[len(lines) // 2 :][:_SNIFFED_LINES])
    try:
        delimiter = csv.Sniffer().sniff(sample, ",;\t|" + " " * (suffix == ".txt")).delimiter
    except csv.Error:
        delimiter = "\t" if suffix == ".tsv" else ","
    rows = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
    return pd.read_csv(
        io.StringIO(text, None),
        sep=delimiter,
        names=range(max(map(len, rows), default=1)),  # pandas would go by the title's width.
        dtype=str,
        na_filter=False,
        skipinitialspace=True,
    )


def _read_parquet(path: Path) -> Table:
    file = pq.ParquetFile(path)
    schema = file.schema_arrow
    images = [field.name for field in schema if _holds_bytes(field.type)]
    cells = _as_text(file.read([name for name in schema.names if name not in images]).to_pandas())
    notes = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = notes.get("info", {}).get("features", {}).items()
    names = {column: kind["names"] for column, kind in features if "names" in kind}
    if not images:
        return Table(path, cells, class_names=names)
    if len(images) > 1:
        raise ValueError(f"it has images in the columns {images}. Keep one of them.")
    folder, count = _unpacked(path), file.metadata.num_rows
    cells = cells.reindex(range(count))
    cells[images[0]] = [str(folder / f"row {row}") for row in range(count)]
    return Table(path, cells, packed=images[0], class_names=names)


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" for field in kind)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _as_text(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.astype(object).map(_text).astype(object).rename(columns=_text)


def _text(cell: Any) -> str:
    if not isinstance(cell, str):
        if pd.api.types.is_list_like(cell) and not isinstance(cell, dict) and len(cell) == 1:
            return _text(cell[0])
        if pd.isna(cell) is True:
            return ""
        cell = int(cell) if isinstance(cell, float) and cell.is_integer() else cell
    return str(cell).strip().strip("\u200b\ufeff")


def _unpacked(path: Path) -> Path:
    return storage.cache_path(storage.stamp(path), suffix="") / path.name


def _size(folder: Path) -> str:
    return str(sum(entry.stat().st_size + 1 for entry in folder.glob("row *")))


def _is_whole(folder: Path) -> bool:
    record = folder / ".size"
    return record.is_file() and record.read_bytes() == _size(folder).encode()
