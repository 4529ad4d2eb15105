import struct
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from spherical_steering.errors import SteeringError
from spherical_steering.formats.gguf import control_vector_bytes, read_control_vector

REPENG = Path(__file__).parents[1] / "fixtures" / "gguf" / "repeng.gguf"
ONES = np.ones(8, np.float32)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "v.gguf"


def write(file, tensors, architecture="controlvector", tokens=()):
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_token_list(tokens)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def test_a_file_from_repeng():
    vector = read_control_vector(REPENG)
    assert list(vector) == [1, 2, 3]
    for block, direction in vector.items():
        assert torch.allclose(direction, (block * torch.arange(32.0)).sin(), atol=1e-6)


def test_what_is_written_has_the_layout_that_llama_cpp_reads(file):
    matrix = torch.arange(10.0).view(5, 2).requires_grad_()
    directions = {12: matrix[:, 0], 1: matrix[:, 1].bfloat16()}
    file.write_bytes(control_vector_bytes(directions, "qwen2", {"method": "caa α"}))
    reader = gguf.GGUFReader(file)
    assert {name: field.contents() for name, field in list(reader.fields.items())[3:]} == {
        "general.architecture": "controlvector",
        "controlvector.layer_count": 2,
        "controlvector.model_hint": "qwen2",
        "spherical_steering.method": "caa α",
    }
    assert [(each.name, each.tensor_type.name, each.data.tolist()) for each in reader.tensors] == [
        ("direction.1", "F32", [1, 3, 5, 7, 9]),
        ("direction.12", "F32", [0, 2, 4, 6, 8]),
    ]
    assert read_control_vector(file)[12].tolist() == [0, 2, 4, 6, 8]


def test_the_hint_is_optional(file):
    assert list(read_control_vector(write(file, {"direction.1": ONES}))) == [1]


@pytest.mark.parametrize(("block", "message"), [(0, "block 0"), (-1, "whole number")])
def test_what_cannot_be_written(block, message):
    with pytest.raises(SteeringError, match=message):
        control_vector_bytes({block: torch.ones(4)}, "llama", {})


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({}, "no directions"),
        ({"direction.0": ONES}, "block 0"),
        ({"direction.-1": ONES}, "named 'direction.-1'"),
        ({"direction.1": ONES.astype(np.float16)}, "is F16"),
        ({"direction.1": ONES.reshape(2, 4)}, r"shape \[2, 4\]"),
        ({"direction.1": ONES * np.nan}, "not finite"),
        ({"direction.1": ONES, "direction.2": ONES[:4]}, "differ in width"),
    ],
)
def test_wrong_tensors(file, tensors, message):
    with pytest.raises(SteeringError, match=f"v.gguf.*{message}"):
        read_control_vector(write(file, tensors))


def test_a_model_is_refused_before_its_vocabulary_is_read(file):
    write(file, {"output.weight": ONES}, "llama", ["token"] * 6000)
    with pytest.raises(SteeringError, match="'llama', so it is a model"):
        read_control_vector(file)


def test_truncation(file):
    content = REPENG.read_bytes()
    for length in [*range(0, len(content), 13), len(content) - 1]:
        file.write_bytes(content[:length])
        with pytest.raises(SteeringError, match="truncated"):
            read_control_vector(file)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (struct.pack("<IIQ", 9, 0, 2**60), "truncated"),
        (struct.pack("<IIQ", 9, 0, 2**60) + bytes(10**6), "far too long"),
        (struct.pack("<IQ", 8, 2**64 - 1), "truncated"),
        (struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 3000, "damaged"),
    ],
    ids=["endless array", "long array", "endless string", "nested arrays"],
)
def test_a_hostile_header(file, value, message):
    file.write_bytes(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value)
    with pytest.raises(SteeringError, match=message):
        read_control_vector(file)


def test_tensors_that_share_their_bytes(file):
    wide = np.ones(1024, np.float32)
    content = write(file, {"direction.1": wide, "direction.2": wide}).read_bytes()
    file.write_bytes(content.replace(struct.pack("<Q", 4096), bytes(8))[:-4096])
    with pytest.raises(SteeringError, match="overlap"):
        read_control_vector(file)


def test_other_files(file):
    with pytest.raises(SteeringError, match="No such file"):
        read_control_vector(file)
    with pytest.raises(SteeringError, match="not a GGUF file"):
        read_control_vector(__file__)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(SteeringError, match=r"pip install '\.\[gguf\]'"):
        read_control_vector(REPENG)
