"""Reads a CSV file with the columns `path`, `label` and, optionally, `split`."""

import csv
import io
import itertools
import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ovp_jax.data.checks import format_list
from ovp_jax.data.examples import Request, Source
from ovp_jax.data.sources.manifest import Manifest
from ovp_jax.data.sources.split_names import SPLIT_NAMES, parse_split_names
from ovp_jax.errors import InputError, format_suggestion

_COLUMNS: tuple[str, ...] = ("path", "label", "split")
_SPLIT_COLUMNS = ("subset", "partition")  # columns with other names are recognized by their values
_MAX_SPLIT_VALUES = 20  # distinct values in one column
_FLAG_COLUMN_PATTERN = re.compile(r"is[_ -]?(train|val|test)(?:ing|id|idation)?(?:_image)?")
_FLAG_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_HEADER_HINT = "The first row must name the columns: path, label and, optionally, split."

logger = logging.getLogger(__name__)


def open_table(path: Path, request: Request) -> Source:
    manifest, missing = Manifest(path.parent), []
    line_number_by_path: dict[str, int] = {}
    for line_number, record in _read_records(path, request.legacy):
        location = f"{path}, line {line_number}"
        name = os.path.normpath(record["path"].replace("\\", "/"))
        if line_number_by_path.setdefault(name, line_number) != line_number:
            raise InputError(
                f"{location}: {name} is also on line {line_number_by_path[name]}. List each image once."
            )
        try:
            manifest.add_file(name, (path.parent / name).stat(), record["label"], record.get("split"))
        except (OSError, ValueError):
            missing.append(f"{name} (line {line_number})")
    if missing:
        raise InputError(
            f"{path} lists files that cannot be found: {format_list(missing)}. "
            f"Use paths that are absolute, or relative to {path.parent.absolute()}."
        )
    if not manifest:
        raise InputError(f"{path} lists no images. Add one row per image below the header.")
    _warn_about_similar_labels(path, manifest.class_names)
    return manifest.to_source(path, request)


def _warn_about_similar_labels(path: Path, class_names: Iterable[str]) -> None:
    """Warns about labels that differ only in case or punctuation.

    `Cat` and `cat` are probably a typo, but `A` and `a` may be distinct classes, so this is not an error.
    """
    spellings: dict[str, list[str]] = {}
    for name in class_names:
        letters = filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold())
        spellings.setdefault("".join(letters) or name, []).append(repr(name))
    if similar_labels := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        logger.warning(
            "These labels in %s are similar, but are treated as different classes: %s",
            path,
            format_list(similar_labels),
        )


def _find_split_columns(path: Path, header: list[str]) -> dict[int, dict[str, str]]:
    """Maps the index of each column that assigns splits to the split that each of its values denotes."""
    candidates = [index for index, name in enumerate(header) if name == "split"] or [
        index for index, name in enumerate(header) if name not in _COLUMNS
    ]
    value_counts: dict[int, Counter[str]] = {index: Counter() for index in candidates}
    for _, cells in itertools.islice(_read_rows(path), 1, None) if candidates else ():
        for index, counts in value_counts.items():
            if index < len(cells) and (cells[index] in counts or len(counts) <= _MAX_SPLIT_VALUES):
                counts[cells[index]] += 1
    split_columns = {}
    for index, counts in value_counts.items():
        splits = parse_split_names(counts)
        if flag := _FLAG_COLUMN_PATTERN.fullmatch(header[index]):
            choices = {True: flag[1], False: "test" if flag[1] == "train" else "train"}
            splits = {
                text: choices[_FLAG_VALUES[text.lower()]] for text in counts if text.lower() in _FLAG_VALUES
            }
        has_split_values = (
            len(counts) <= _MAX_SPLIT_VALUES
            and len(set(splits.values())) > 1
            and sum(counts[text] for text in splits) > counts.total() / 2
        )
        if header[index] in ("split", *_SPLIT_COLUMNS) or has_split_values:
            split_columns[index] = splits
    return split_columns


def _read_records(path: Path, legacy: bool) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row's line number and its path, label and split (one of SPLITS), by column name."""
    rows = _read_rows(path)
    header = [name.lower() for name in next(rows, (0, list[str]()))[1]]
    columns, splits = _get_column_indices(path, header), dict[str, str]()
    if "split" in columns or not legacy:
        split_columns = _find_split_columns(path, header)
        if len(split_columns) > 1:
            names = format_list([repr(header[index]) for index in split_columns])
            raise InputError(f"{path} has several columns that may assign splits: {names}. Name one 'split'.")
        if split_columns:
            ((columns["split"], splits),) = split_columns.items()
    for line_number, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line_number}: the row has {len(cells)} cells, "
                f"but the header has {len(header)}. "
                "Quote any cell that contains the delimiter."
            )
        record = {name: cells[index] if index < len(cells) else "" for name, index in columns.items()}
        if empty_columns := [name for name, cell in record.items() if not cell]:
            raise InputError(
                f"{path}, line {line_number}: the {empty_columns[0]} is empty. "
                "Provide a value or remove the row."
            )
        if "split" in record:
            if (text := record["split"]) not in splits:
                raise InputError(
                    f"{path}, line {line_number}: {text!r} is not a split. "
                    f"{format_suggestion(text.lower(), SPLIT_NAMES)} "
                    f"The column {header[columns['split']]!r} assigns the splits; rename it if it does not."
                )
            record["split"] = splits[text]
        yield line_number, record


def _get_column_indices(path: Path, header: list[str]) -> dict[str, int]:
    if missing := [name for name in ("path", "label") if name not in header]:
        raise InputError(
            f"{path} has no {' or '.join(missing)} column, "
            f"only {format_list(list(map(repr, header)))}. {_HEADER_HINT}"
        )
    columns = {name: header.index(name) for name in _COLUMNS if name in header}
    if duplicate_columns := [name for name in columns if header.count(name) > 1]:
        raise InputError(f"{path} has more than one {duplicate_columns[0]} column. Keep one.")
    return columns


def _read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and whitespace-stripped cells of each non-blank row."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text ({error}). Save it as "CSV UTF-8".') from error
    first_line = text.lstrip().partition("\n")[0][:1000]
    try:
        # Sniff only the header, since file names and labels may contain other delimiters.
        delimiter = csv.Sniffer().sniff(first_line, delimiters=",;\t|").delimiter
    except csv.Error as error:
        raise InputError(f"{path} starts with {first_line[:80]!r}. {_HEADER_HINT}") from error
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error
