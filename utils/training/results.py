"""The table of `results.csv`. A run keeps it as text, which costs the same to copy and save however long it grows."""

import csv
import io
import math

Row = dict[str, float | None]


def with_row(table: str, row: Row) -> str:
    header = "" if table else ",".join(row) + "\n"
    return table + header + ",".join(map(_cell, row.values())) + "\n"


def parse(table: str) -> list[Row]:
    rows = csv.DictReader(io.StringIO(table))
    return [{column: float(cell) if cell else None for column, cell in row.items()} for row in rows]


def _cell(value: float | None) -> str:
    if value is None or math.isnan(value):
        return ""
    return str(value) if isinstance(value, int) else f"{value:.6g}"
