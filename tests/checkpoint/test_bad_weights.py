import itertools
import json
import os
import sys
import zipfile

import pytest
import torch
from meta_models import compiled, tensors_of
from safetensors.torch import save, save_file
from torch import nn

import apir
from apir.checkpoint.formats import arrays, huggingface

GOOD = {"weight": torch.ones(2, 3), "bias": torch.ones(2)}
BIAS = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def with_header(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def assert_refused(path, message):
    model = nn.Linear(3, 2)
    before = tensors_of(model)
    with pytest.raises(apir.Error, match=message):
        apir.load_weights(model, path)
    torch.testing.assert_close(tensors_of(model), before, rtol=0, atol=0)


FILES = {
    "lacks bias": save({"weight": GOOD["weight"]}),
    "no place for other": save(GOOD | {"other": torch.ones(1)}),
    r"bias has the shape \[2\] in the model, but \[3\]": save(GOOD | {"bias": torch.ones(3)}),
    "Git LFS": b"version 1\noid sha256:00\n",
    "torch.save": b"PK\x03\x04\0\0\x08\x08",
    "as 'F4'": with_header({"bias": BIAS | {"dtype": "F4", "shape": [16]}}),
}
DAMAGED = {
    "cut in the data": save(GOOD)[:-1],
    "cut in the header": save(GOOD)[:20],
    "empty": b"",
    "too long": save(GOOD) + b"\0",
    "a huge header": (2**40).to_bytes(8, "little") + b"{}",
    "no JSON": with_header(b'{"bias": '),
    "no UTF-8": with_header(b'{"\xff": 1}'),
    "deeply nested": with_header(b"[" * 100_000),
    "no object": with_header([]),
    "a name twice": with_header(
        b'{"bias": %b, "bias": %b}' % tuple(json.dumps(BIAS | {"data_offsets": [n, n + 8]}).encode() for n in (0, 8)),
        bytes(16),
    ),
    "a negative size": with_header({"bias": BIAS | {"shape": [-2]}}),
    "no entry": with_header({"text": "F32"}),
    "an unknown dtype": with_header({"bias": BIAS | {"dtype": "F5"}}),
    "a huge shape": with_header({"bias": BIAS | {"shape": [2**60]}}),
    "an overlap": with_header({"bias": BIAS, "weight": BIAS}),
    "a gap": with_header({"bias": BIAS | {"data_offsets": [4, 12]}}, bytes(12)),
}


@pytest.mark.parametrize("problem", DAMAGED)
def test_a_damaged_file_is_named_and_changes_nothing(tmp_path, problem):
    (tmp_path / "model.safetensors").write_bytes(DAMAGED[problem])
    assert_refused(tmp_path, "model.safetensors is not a valid safetensors file: it is truncated or damaged")


def test_without_the_library_the_error_names_the_extra(tmp_path, monkeypatch):
    save_file(GOOD, tmp_path / "model.safetensors")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert_refused(tmp_path, r"pip install 'apir\[safetensors\]'")


@pytest.mark.parametrize("message", FILES)
def test_a_bad_file_changes_nothing(tmp_path, message):
    (tmp_path / "model.safetensors").write_bytes(FILES[message])
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../outside.safetensors", "outside its folder"),
        ("..\\outside.safetensors", "outside its folder"),
        ("{}/outside.safetensors", "outside its folder"),
        ("absent.safetensors", "cannot read .*absent"),
        ("", "not an ordinary file"),
        ("weight.safetensors", "'bias' is in weight.safetensors, but it is not"),
        (3, "weight_map"),
    ],
)
def test_a_bad_index_changes_nothing(tmp_path, shard, message):
    (inside := tmp_path / "model").mkdir()
    save_file(GOOD, tmp_path / "outside.safetensors")
    save_file({"weight": GOOD["weight"]}, inside / "weight.safetensors")
    shards = {"weight": "weight.safetensors", "bias": shard.format(tmp_path) if isinstance(shard, str) else shard}
    (inside / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_refused(inside, message)


def test_an_index_may_be_saved_on_windows_and_lead_through_links(tmp_path, monkeypatch):
    (inside := tmp_path / "snapshot").mkdir()
    save_file(GOOD, tmp_path / "blob")
    (inside / "part.safetensors").symlink_to("../blob")
    text = json.dumps({"weight_map": dict.fromkeys(GOOD, "part.safetensors")}, indent=2)
    (inside / "model.safetensors.index.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    apir.load_weights(model := nn.Linear(3, 2), inside)
    torch.testing.assert_close(tensors_of(model), GOOD)
    monkeypatch.setattr(huggingface, "MAX_JSON_BYTES", 10)
    assert_refused(inside, "the limit is 10")


def test_paths_that_name_no_one_checkpoint(tmp_path):
    assert_refused(tmp_path / "absent", "cannot read .*absent")
    assert_refused(GOOD, "path of a file or folder, not a dict")
    assert_refused(tmp_path, "has no weights")
    for name in "ab":
        save_file(GOOD, tmp_path / f"{name}.safetensors")
    assert_refused(tmp_path, "both a.safetensors and b.safetensors")


def test_a_file_that_changes_before_the_first_call_is_refused(tmp_path):
    model, path = compiled("dp=2", lambda: nn.Linear(3, 2)), tmp_path / "x.safetensors"
    save_file(GOOD, path)
    apir.load_weights(model, path)
    save_file(GOOD, path, {"step": "2"})
    with pytest.raises(apir.Error, match="has changed since"):
        model(torch.ones(2, 3))
    with pytest.raises(apir.Error, match="no values for weight, bias"):
        model(torch.ones(2, 3))
    apir.load_weights(model, path)
    assert apir.full(model(torch.ones(2, 3))).tolist() == [[4, 4], [4, 4]]


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_file_that_changes_but_keeps_its_size_and_time_is_refused(is_replaced, tmp_path):
    model, path = compiled("dp=2", lambda: nn.Linear(3, 2)), tmp_path / "x.safetensors"
    path.write_bytes(save(GOOD))
    before = path.stat()
    apir.load_weights(model, path)
    if is_replaced:
        path.unlink()
    path.write_bytes(save({name: 2 * each for name, each in GOOD.items()}))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(apir.Error, match="has changed since"):
        model(torch.ones(2, 3))


def test_a_file_that_changes_while_it_is_read_changes_nothing(tmp_path, monkeypatch):
    path, read, calls = tmp_path / "x.safetensors", arrays._read_exactly, itertools.count()
    path.write_bytes(save(GOOD))
    monkeypatch.setattr(arrays, "_read_exactly", lambda *args: (read(*args), next(calls) and path.touch())[0])
    assert_refused(path, "has changed since")


FLOAT8 = torch.ones(2, 3).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    "stored",
    [
        {"weight": FLOAT8, "weight_scale_inv": torch.ones(1)},
        {"weight": FLOAT8, "factors.0": torch.ones(1)},
        {"weight": torch.ones(2, 3, dtype=torch.int8)},
        {"qweight": torch.ones(2, 1, dtype=torch.int32), "scales": torch.ones(2)},
    ],
)
def test_quantized_weights_are_not_loaded_without_their_scales(stored, tmp_path):
    save_file(stored, tmp_path / "x.safetensors")
    with pytest.raises(apir.Error, match="without their scales"):
        apir.load_weights(nn.Linear(3, 2), tmp_path, strict=False)


def test_float8_is_converted_only_if_it_has_no_scales(tmp_path):
    save_file(GOOD | {"weight": FLOAT8}, tmp_path / "x.safetensors")
    apir.load_weights(model := nn.Linear(3, 2), tmp_path)
    torch.testing.assert_close(tensors_of(model), GOOD)
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    assert_refused(tmp_path, "quantization_config")

    scaled = nn.Linear(3, 2).to(torch.float8_e4m3fn)
    scaled.register_buffer("scale", torch.ones(1))
    apir.save(tmp_path / "scaled", model=scaled)
    apir.save(tmp_path / "plain", model=model)
    assert apir.load(tmp_path / "scaled", model=scaled).missing_keys == []
    for name, other in (("scaled", model), ("plain", scaled)):
        with pytest.raises(apir.Error, match="without scale"):
            apir.load(tmp_path / name, model=other, strict=False)


def test_a_compressed_pickle_is_not_unpacked(tmp_path):
    torch.save(GOOD, tmp_path / "good.bin")
    with zipfile.ZipFile(tmp_path / "good.bin") as good, zipfile.ZipFile(tmp_path / "bad.bin", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, good.read(name), zipfile.ZIP_DEFLATED if name.endswith(".pkl") else zipfile.ZIP_STORED)
    assert_refused(tmp_path / "bad.bin", r"bad\.bin.*compressed")


def test_a_url_in_a_file_is_not_followed(tmp_path):
    (index := tmp_path / "index.json").write_text(json.dumps({"weight_map": {"bias": "part::memory://other"}}))
    assert_refused(index, "points outside its folder")
    save_file(GOOD, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "memory://other"}))
    with pytest.raises(apir.Error, match="is not followed"):
        apir.load_weights(nn.Linear(3, 2, device="meta"), tmp_path)
