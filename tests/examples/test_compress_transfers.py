import copy
import re
import shlex
from pathlib import Path

import pytest
import torch

import apir
from apir_tools.opt import main as apir_opt
from apir_tools.support.loading import import_file

ROOT = Path(__file__).parents[2]
example = import_file(str(ROOT / "examples" / "compress_transfers.py"))


def passes(**options):
    return apir.default_passes().insert_after("insert-collectives", example.CompressTransfers(**options))


def received(**options):
    model, batch = example.build()
    module = passes(**options).run(apir.capture(model, apir.Mesh(pp=2), *batch))
    return {
        (op.result.type.dtype, op.is_backward)
        for op in module.walk()
        if op.name == "pipe.recv" and op.result.type.shape
    }


def test_large_values_travel_in_bfloat16_both_ways():
    assert received() == {(torch.bfloat16, False), (torch.bfloat16, True)}
    assert received(min_elements=10**6) == {(torch.float32, False), (torch.float32, True)}


def test_gradients_stay_within_the_tolerance():
    torch.manual_seed(0)
    plain, batch = example.build()
    model = apir.compile(copy.deepcopy(plain), apir.Mesh(dp=2, pp=2), passes=passes(), check=True)
    model(*batch).backward()
    plain(*batch).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        assert 0 < (apir.full(ours.grad) - theirs.grad).abs().max() < 0.02 * theirs.grad.abs().max()


def test_the_check_holds_the_pass_to_its_tolerance():
    model, batch = example.build()
    with pytest.raises(apir.CheckError, match=r"(?s)compress-transfers changed.*compress_transfers.py:\d+"):
        apir.compile(model, apir.Mesh(pp=2), passes=passes(tolerance=1e-6), check=True)(*batch)


def test_the_script_and_its_command_line(capsys, monkeypatch):
    example.main()
    losses = re.search(r"loss: (\S+), and (\S+)", capsys.readouterr().out).groups()
    assert float(losses[0]) == pytest.approx(float(losses[1]), rel=1e-3)
    monkeypatch.chdir(ROOT)
    assert apir_opt(shlex.split(example.__doc__.partition("apir-opt")[2].replace("\\\n", ""))) == 0
    assert re.search(r"dist.transfer \S+ : bf16", capsys.readouterr().out)
