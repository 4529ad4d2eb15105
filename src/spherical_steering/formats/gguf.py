"""Reads and writes llama.cpp control vectors. `direction.N` is added to block N's output."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spherical_steering.errors import SteeringError, check_count, check_extra
from spherical_steering.files import as_path

ARCHITECTURE = "controlvector"
HINT = f"{ARCHITECTURE}.model_hint"
DIRECTION = re.compile(r"direction\.(0|[1-9][0-9]{0,8})")
# A direction takes seven reads, so this is room for more than a thousand blocks.
MOST_READS = 10_000
AGAIN = "Download or export it again."


def read_control_vector(path: str | os.PathLike) -> dict[int, Tensor]:
    """By zero-based block."""
    gguf, file = _package(), as_path(path)
    if not os.path.isfile(file):
        raise SteeringError(f"No such file: {path}. Give the path of a .gguf control vector.")
    try:
        reader = _open(gguf, file)
        directions = dict(sorted(_direction(tensor) for tensor in reader.tensors))
        _check(directions)
        return directions
    except SteeringError as error:
        raise SteeringError(f"Cannot use {path} as a control vector: {error}") from error.__cause__


def control_vector_bytes(
    directions: Mapping[int, Tensor], model_hint: str, notes: Mapping[str, str]
) -> bytes:
    """The content of a file that llama.cpp and repeng load. Nothing is normalised."""
    gguf = _package()
    vectors = {
        check_count("A block", block, least=0): vector.detach().to("cpu", torch.float32)
        for block, vector in directions.items()
    }
    texts = {f"spherical_steering.{key}": note for key, note in notes.items()}
    try:
        _check(vectors)
    except SteeringError as error:
        raise SteeringError(f"Cannot write this control vector: {error}") from None
    # The package writes only to a path.
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "vector.gguf"
        writer = gguf.GGUFWriter(file, ARCHITECTURE)
        writer.add_int32(f"{ARCHITECTURE}.layer_count", len(vectors))
        for key, text in ({HINT: model_hint} | texts).items():
            writer.add_string(key, text)
        for block in sorted(vectors):
            writer.add_tensor(f"direction.{block}", vectors[block].contiguous().numpy())
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        return file.read_bytes()


def _package() -> Any:
    check_extra("gguf", "gguf")
    import gguf

    return gguf


def _open(gguf: Any, file: Path) -> Any:
    class Reader(gguf.GGUFReader):
        """The package's reader follows a header's counts past the end of the file, for ever."""

        reads = 0

        def _get(self, offset: int, dtype: Any, count: int = 1, *more: Any, **named: Any) -> Any:
            self.reads += 1
            # Checked as it goes, or a model's vocabulary would be parsed before it is refused.
            _check_architecture(_text(self, "general.architecture") or ARCHITECTURE)
            if self.reads > MOST_READS:
                raise SteeringError(f"its header is far too long for one. {AGAIN}")
            if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise SteeringError(f"it is truncated or damaged. {AGAIN}")
            return super()._get(offset, dtype, count, *more, **named)

    try:
        with np.errstate(over="raise"):
            reader = Reader(file)
    except SteeringError:
        raise
    except OSError as error:
        raise SteeringError(f"it cannot be read ({error.strerror}). Check your access.") from error
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise SteeringError(
            f"it is truncated, damaged or not a GGUF file ({error!s:.100}). {AGAIN}"
        ) from error
    _check_architecture(_text(reader, "general.architecture"))
    # Tensors that share their bytes could make a small file fill the memory.
    if sum(tensor.n_bytes for tensor in reader.tensors) > len(reader.data):
        raise SteeringError(f"its tensors overlap. {AGAIN}")
    return reader


def _text(reader: Any, key: str) -> str | None:
    field = getattr(reader, "fields", {}).get(key)
    if field is None or [kind.name for kind in field.types] != ["STRING"]:
        return None
    return field.parts[-1][:200].tobytes().decode(errors="replace")


def _check_architecture(name: str | None) -> None:
    if name != ARCHITECTURE:
        raise SteeringError(
            f"its architecture is {name!r}, so it is a model or an adapter. Give a file written by "
            "repeng or llama-cvector-generator."
        )


def _direction(tensor: Any) -> tuple[int, Tensor]:
    name = DIRECTION.fullmatch(tensor.name)
    if not name:
        raise SteeringError(
            f"it has a tensor named {tensor.name!r:.80}. Export only tensors named direction.N."
        )
    if tensor.tensor_type.name != "F32":
        raise SteeringError(f"{tensor.name} is {tensor.tensor_type.name}. Export it as F32.")
    return int(name[1]), torch.from_numpy(np.array(tensor.data, dtype=np.float32))


def _check(directions: Mapping[int, Tensor]) -> None:
    if not directions:
        raise SteeringError("it has no directions. Export at least one.")
    if 0 in directions:
        raise SteeringError(
            "it has a direction for block 0, which llama.cpp refuses. Use blocks from 1 up."
        )
    for block, vector in directions.items():
        if vector.dim() != 1 or not len(vector):
            raise SteeringError(
                f"direction.{block} has the shape {list(vector.shape)}. Export one vector a block."
            )
        if not vector.isfinite().all():
            raise SteeringError(f"direction.{block} has values that are not finite. Fit it again.")
    widths = sorted({len(vector) for vector in directions.values()})
    if len(widths) > 1:
        raise SteeringError(
            f"its directions differ in width ({widths[0]} to {widths[-1]}). "
            "Export directions from one model only."
        )
