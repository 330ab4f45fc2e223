"""The digests of a model in a local directory."""

import hashlib
import json
import shutil

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from tiltyard.specs import model_digest
from tiltyard.specs.model_digest import hash_model_files


def test_a_small_model_is_hashed_in_full(model_dir):
    names = ("config.json", "generation_config.json", "model.safetensors")
    expected = {name: hashlib.sha256((model_dir / name).read_bytes()).hexdigest() for name in names}
    assert hash_model_files(model_dir, includes_tokenizer=False) == expected
    assert "chat_template.jinja" in hash_model_files(model_dir, includes_tokenizer=True)


@pytest.mark.parametrize("changed_name", ["layer0", "layer1", "layer2"])
def test_sampling_covers_each_tensor_and_ignores_the_location(tmp_path, monkeypatch, changed_name):
    monkeypatch.setattr(model_digest, "MAX_FULL_HASH_BYTES", 0)
    monkeypatch.setattr(model_digest, "EVENLY_SPACED_BLOCK_COUNT", 1)
    tensors = {"layer0": np.zeros(50_000), "layer1": np.zeros(4), "layer2": np.zeros(90_000)}
    (directory := tmp_path / "model").mkdir()
    save_file(tensors, directory / "model.safetensors")
    original = hash_model_files(shutil.copytree(directory, tmp_path / "copy"), False)
    assert hash_model_files(directory, False) == original
    (changed_directory := tmp_path / "changed").mkdir()
    tensors[changed_name] += 1
    save_file(tensors, changed_directory / "model.safetensors")
    assert hash_model_files(changed_directory, False) != original


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_only_a_few_megabytes_of_a_large_file_are_read(tmp_path, name):
    tensor_bytes = 1 << 25
    tensors = {
        str(i): {"data_offsets": [i * tensor_bytes, (i + 1) * tensor_bytes]} for i in range(128)
    }
    header = json.dumps(tensors).encode() if name.endswith("safetensors") else b"PK"
    with (tmp_path / name).open("wb") as file:  # A sparse file of 4 GiB.
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + len(tensors) * tensor_bytes)
    before = psutil.Process().io_counters().read_chars
    assert hash_model_files(tmp_path, False).keys() == {name}
    assert psutil.Process().io_counters().read_chars - before < 64 << 20
