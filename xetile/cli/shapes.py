"""Lists of GEMM shapes, from CSV (as typed, or as a spreadsheet saves it) or JSON."""

import csv
import difflib
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xetile.cli.type_names import SPELLINGS

_REQUIRED = ("m", "n", "k")
_DELIMITERS = ",;\t|"
_FLAGS = {"true": True, "yes": True, "1": True, "t": True, "false": False, "no": False, "0": False, "n": False}

_Record = tuple[str, list[tuple[str, Any]]]  # where it is in the file, and its (field, value) pairs


@dataclass(frozen=True)
class Shape:
    """C[batch, m, n] = op(A) op(B). `order` is the memory order of all three: "C" or "F"."""

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "fp32"
    trans_a: bool = False
    trans_b: bool = False
    order: str = "C"


class _Object(list[tuple[str, Any]]):
    """A JSON object as its pairs, which shows a key that is given twice."""


def _size(text: str) -> int:
    if re.fullmatch(r"\d{1,3}([.,'\s]\d{3})+([.,]0+)?", text):
        raise ValueError("which is ambiguous; write a whole number without thousands separators or decimals")
    if re.fullmatch(r"0\d+", text):
        raise ValueError("which looks like the tail of a number; write no thousands separators or leading zeros")
    if scientific := re.fullmatch(r"([1-9])(?:[.,]|(?=[eE]))([0-9]*)[eE]\+?([0-9]{1,2})", text):
        lead, decimals, exponent = scientific[1], scientific[2], int(scientific[3])
        if len(decimals) < exponent:
            raise ValueError("which a spreadsheet may have rounded; write all of its digits")
        if not decimals[exponent:].strip("0"):
            text = lead + decimals[:exponent]
    match = re.fullmatch(r"\+?([1-9][0-9]{0,11})([.,](0|00|00000*))?|([1-9][0-9]{3,11})[.,]000", text)
    if not match:
        raise ValueError("which is not a size; write a positive whole number of up to 12 plain digits, such as 1024")
    return int(match[1] or match[4])


def _one_of(choices: dict[str, Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if text.lower() not in choices:
            raise ValueError(f"which is unknown; use one of {', '.join(choices)}")
        return choices[text.lower()]

    return parse


_PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys((*_REQUIRED, "batch"), _size),
    "dtype": _one_of(SPELLINGS),
    "trans_a": _one_of(_FLAGS),
    "trans_b": _one_of(_FLAGS),
    "order": _one_of({"c": "C", "f": "F"}),
}


def _field_name(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().lower())


def _check_names(names: list[str], where: str) -> None:
    """Other fields are ignored, but not one that seems to stand for an absent field, whose default would be wrong."""
    for field in _PARSERS:
        if names.count(field) > 1:
            raise ValueError(f"{where}: {field} is given twice; keep one")
        if field in names or field in _REQUIRED:
            continue
        for name in names:
            if name not in _PARSERS and (name.startswith(field) or difflib.get_close_matches(name, [field], 1, 0.7)):
                raise ValueError(f"{where}: {name!r} is not read, but resembles {field!r}; rename or remove it")


def _shape(where: str, pairs: list[tuple[str, Any]]) -> Shape:
    fields = {}
    for name, value in pairs:
        text = "" if value is None else str(value).strip()
        if name in _PARSERS and text:
            try:
                fields[name] = _PARSERS[name](text)
            except ValueError as error:
                raise ValueError(f"{where}: {name} is {text!r}, {error}") from None
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise ValueError(f"{where}: no value for {', '.join(missing)}; every shape needs m, n and k")
    return Shape(**fields)


def _json_records(text: str) -> Iterator[_Record]:
    try:
        cases = json.loads(text, object_pairs_hook=_Object, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: not valid JSON ({error.msg}); correct column {error.colno}") from None
    except RecursionError:
        cases = None
    if isinstance(cases, _Object):
        lists = [value for key, value in cases if _field_name(key) == "cases"]
        cases = lists[0] if len(lists) == 1 else None
    if type(cases) is not list:
        raise ValueError('top level: no list of shapes; write [{"m": 64, "n": 64, "k": 64}] or {"cases": [...]}')
    for number, case in enumerate(cases, 1):
        if not isinstance(case, _Object):
            raise ValueError(f'case {number}: not an object; write it as {{"m": 64, "n": 64, "k": 64}}')
        pairs = [(_field_name(key), value) for key, value in case]
        _check_names([name for name, _ in pairs], f"case {number}")
        yield f"case {number}", pairs


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    where = f"line {start + 1}"
    try:
        for row in reader:
            yield where, row
            where = f"line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise ValueError(f"{where}: not valid CSV ({error}); check its quotation marks") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The header's index and its delimiter. Titles and notes may come before it, but no row of sizes."""
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            names = [_field_name(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if set(_REQUIRED) <= set(names):
                return index, delimiter
            if sum(name.isdigit() for name in names) >= len(_REQUIRED):
                raise ValueError(f"line {index + 1}: sizes come before any header; name the columns m, n and k above")
    raise ValueError("line 1: no header here or below; name the columns m, n and k, separated by commas")


def _csv_records(text: str) -> Iterator[_Record]:
    lines = io.StringIO(text, newline="").readlines()
    rows = _rows(lines, *_find_header(lines))
    where, header = next(rows)
    names = [_field_name(cell) for cell in header]
    _check_names(names, where)
    named = max(index for index, name in enumerate(names, 1) if name)
    for where, row in rows:
        cells = [cell.strip() for cell in row]
        is_comment = bool(cells) and cells[0].startswith("#") and not any(cells[1:])
        if not any(cells) or is_comment or row == header:
            continue
        if len(cells) > len(names) or any(cells[named:]):
            raise ValueError(
                f"{where}: {len(cells)} cells, but the header names {named}; "
                "name every column, and write numbers without thousands separators"
            )
        yield where, list(zip(names, cells, strict=False))


def read_shapes(path: str | os.PathLike[str]) -> list[Shape]:
    """The shapes in a file, in order. Anything doubtful raises a ValueError that says where it is and why."""
    file = Path(path)
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{file}, line {line}: not UTF-8 text; save the file as CSV UTF-8, or as JSON") from None
    is_json = file.suffix.lower() == ".json" or (file.suffix.lower() != ".csv" and text.lstrip()[:1] in ("[", "{"))
    try:
        shapes = [_shape(*record) for record in (_json_records if is_json else _csv_records)(text)]
    except ValueError as error:
        raise ValueError(f"{file}, {error}") from None
    if not shapes:
        raise ValueError(f"{file} holds no shapes; add one with its m, n and k")
    return shapes
