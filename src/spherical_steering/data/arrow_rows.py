"""Rows from Arrow tables: Parquet files and Hugging Face datasets.

Both libraries are slow to import, so each is imported where it is needed.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from spherical_steering.data.rows import Row, check_size, column_keys
from spherical_steering.errors import SteeringError, listing

_BATCH_ROWS = 256


def parquet_rows(data: bytes, name: str) -> Iterator[Row]:
    """The rows of a Parquet file."""
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        unpacked = sum(group.total_byte_size for group in groups)
        check_size(name, size=unpacked, rows=file.metadata.num_rows)
        yield from _rows(file.iter_batches(_BATCH_ROWS), name)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        raise SteeringError(
            f"{name} is not a readable Parquet file ({_reason(error)}). Save or download it again."
        ) from error


def dataset_rows(path: str, name: str, split: str | None, subset: str | None) -> Iterator[Row]:
    """The rows of one split of a Hub dataset or a dataset folder, with class ids as names."""
    import datasets

    try:
        dataset = datasets.load_dataset(path, subset, split=split)
    except Exception as error:  # datasets, the Hub client and each file reader raise their own.
        raise _loading_error(error, path, name) from error
    if split is None:
        dataset = dataset[_default_split(list(dataset), name)]
    check_size(name, rows=len(dataset))

    class_names = {}
    for key, feature in zip(
        column_keys(dataset.features, name), dataset.features.values(), strict=True
    ):
        item = getattr(feature, "feature", feature)  # A list of classes, or one.
        if isinstance(item, datasets.ClassLabel):
            class_names[key] = dict(enumerate(item.names))
    for row in _rows(dataset.with_format("arrow").iter(_BATCH_ROWS), name):
        for key, names in class_names.items():
            ids = row.cells[key]
            row.cells[key] = list(map(names.get, ids)) if isinstance(ids, list) else names.get(ids)
        yield row


def _rows(batches: Iterable[Any], name: str) -> Iterator[Row]:
    size = number = 0
    for batch in batches:
        size += batch.nbytes  # A small file can unpack to far more than it declares.
        check_size(name, size=size)
        keys = column_keys(batch.column_names, name)
        for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            number += 1
            yield Row(dict(zip(keys, cells, strict=True)), f"{name}, row {number}")


def _default_split(splits: list[str], name: str) -> str:
    if "train" in splits:
        return "train"
    if len(splits) == 1:
        return splits[0]
    raise SteeringError(f"{name} has the splits {listing(splits)}. Pick one with the split option.")


def _loading_error(error: Exception, path: str, name: str) -> SteeringError:
    if str(error).startswith(("Config name is missing", "BuilderConfig", "Unknown split")):
        # These list what is on offer, in the library's own word for a subset.
        offer = str(error).split("\nExample of usage")[0].replace("\n", " ")
        option = "split" if offer.startswith("Unknown split") else "subset"
        return SteeringError(f"{name}: pick a {option} with the {option} option. {offer:.400}")
    if os.path.isdir(path):
        return SteeringError(
            f"{name} is a folder that does not load as a dataset ({_reason(error)}). "
            "Give the path of one file."
        )
    return SteeringError(
        f"{name}: no such file, and it does not load as a Hub dataset ({_reason(error)}). "
        "Check the name, the connection and, for a gated dataset, your login."
    )


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
