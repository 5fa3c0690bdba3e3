"""Rows of typed tables: pandas DataFrames, Parquet files and Hugging Face datasets."""

from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from tuning_sdk.datasets.faults import Faults
from tuning_sdk.datasets.layouts import Layouts, Record
from tuning_sdk.datasets.tables import rows_under

_BATCH_ROWS = 1000
_NARROW_FLOATS = ("float", "float32", "halffloat", "float16")  # as Python's floats, their 0.1 is 0.10000000149


def read_data_frame(frame: Any, layouts: Layouts, faults: Faults) -> Iterator[tuple[int, Record]]:
    def cells(column: Any) -> list[Any]:
        return list(column.to_numpy()) if str(column.dtype).lower() in _NARROW_FLOATS else column.tolist()

    batches = (
        [cells(column) for _, column in frame.iloc[start : start + _BATCH_ROWS].items()]
        for start in range(0, len(frame), _BATCH_ROWS)
    )
    return _read_batches(list(frame.columns), batches, layouts, faults) if len(frame) else iter(())


def read_hub_dataset(dataset: Any, layouts: Layouts, faults: Faults) -> Iterator[tuple[int, Record]]:
    schema = dataset.features.arrow_schema
    batches = (
        [_without_padding(batch[field.name], field.type) for field in schema]
        for batch in dataset.with_format(None).iter(_BATCH_ROWS)
    )
    return _read_batches(schema.names, batches, layouts, faults)


def read_parquet(stream: IO[bytes], layouts: Layouts, faults: Faults) -> Iterator[tuple[int, Record]]:
    from pyarrow.parquet import ParquetFile

    def cells(column: Any) -> list[Any]:
        if str(column.type) in _NARROW_FLOATS:
            return list(column.to_numpy(zero_copy_only=False))
        return _without_padding(column.to_pylist(), column.type)

    file = ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    batches = ([cells(column) for column in batch.columns] for batch in file.iter_batches(_BATCH_ROWS))
    return _read_batches(file.schema_arrow.names, batches, layouts, faults)


def _read_batches(
    names: Sequence[Any], batches: Iterable[list[list[Any]]], layouts: Layouts, faults: Faults
) -> Iterator[tuple[int, Record]]:
    rows = (cells for columns in batches for cells in zip(*columns, strict=True))
    return rows_under(1, [str(name).strip() or "unnamed" for name in names], enumerate(rows, 1), layouts, faults)


def _without_padding(values: list[Any], arrow_type: Any) -> list[Any]:
    """Arrow gives each tool call the arguments of all the others, as nulls, and each tool their parameters."""

    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strip(item) for key, item in value.items() if item is not None}
        return [strip(item) for item in value] if isinstance(value, list) else value

    return strip(values) if "struct<" in str(arrow_type) else values
