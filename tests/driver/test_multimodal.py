"""Vision-language models and packed sequences, whose Python reads the values of their inputs, are captured whole."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from captured import Apply, Twins, rows
from processes import run_in_processes
from strict_nccl import run_on_nccl
from training import assert_mesh_changes_nothing, assert_same, train
from watching import Watch

import apir
from apir.cost.cluster import nominal_cluster

TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PICTURE = 60


def illustrated(starts, length=12):
    """Each row has a picture of four tokens, unless its start is None."""
    ids = torch.randint(3, 50, (len(starts), length))
    for row, start in enumerate(starts):
        if start is not None:
            ids[row, start : start + 4] = PICTURE
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def gemma3():
    hf = pytest.importorskip("transformers")
    vision = VISION | {"image_size": 16, "patch_size": 8}
    config = hf.Gemma3Config(text_config=TEXT, vision_config=vision, mm_tokens_per_image=4, image_token_index=PICTURE)
    batches = [illustrated(each) | {"pixel_values": torch.randn(2, 3, 16, 16)} for each in [(2, None, 7), (None, 0, 3)]]
    batches = [each | {"token_type_ids": (each["input_ids"] == PICTURE).long()} for each in batches]
    return hf.Gemma3ForConditionalGeneration(config), batches


def qwen2_5_vl():
    hf = pytest.importorskip("transformers")
    text = TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1], "temporal_patch_size": 1}
    config = hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, image_token_id=PICTURE, video_token_id=61)
    batches = []
    for step, starts in enumerate([(2, 5), (4, 1), (0, 3), (5, 2), (1, 1)]):
        batch = illustrated(starts) | {
            "attention_mask": (torch.arange(12) < torch.tensor([[12], [12 - step % 3]])).long()
        }
        batch |= {"pixel_values": torch.randn(32, 12), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
        batches.append(batch | {"mm_token_type_ids": (batch["input_ids"] == PICTURE).int()})
    return hf.Qwen2_5_VLForConditionalGeneration(config), batches


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*(whole batch|no sharding rule)")
@pytest.mark.parametrize(("make", "mesh", "compiles"), [(gemma3, "dp=2,pp=2", 1), (qwen2_5_vl, "fsdp=2,tp=2", 2)])
def test_pictures_may_be_anywhere_in_the_text(make, mesh, compiles):
    def scenario(parallel):
        model, batches = make()
        return train(parallel(model), batches), getattr(model.model, "rope_deltas", None)

    watch = Watch(id)
    assert_mesh_changes_nothing(scenario, mesh, 1e-4, passes=watch.before("canonicalize"))
    assert len(watch.seen) == compiles


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("pictures", [4, 3, 0])
def test_a_pipeline_keeps_its_microbatches(pictures):
    def function(self, x, is_picture, patches):
        return self.linear((x * self.w).masked_scatter(is_picture[..., None], self.eye(patches))).square().mean()

    is_picture = (torch.randperm(12) < pictures).view(4, 3)
    twins = Twins(Apply(function, eye=torch.nn.Linear(2, 6)), apir.Mesh(pp=2))
    twins.call(rows(4, 3, 6), is_picture, rows(pictures, 2))
    assert twins.compiled.forward.last.program.module.microbatches == 4
    with pytest.warns(apir.CaptureWarning), pytest.raises(RuntimeError, match="Number of elements"):
        twins.compiled(rows(4, 3, 6), torch.ones_like(is_picture), rows(pictures, 2))


def reads_everything(self, x, lengths):
    """The first rank's samples alone would give other answers."""
    self.total += 1
    h = self.linear(x[:, : lengths.max()])
    h = h.masked_scatter((lengths == 2)[:, None, None], (x * self.w).flatten(0, 1))
    loss = h[lengths > 2].square().mean() + F.ctc_loss(
        h.log_softmax(-1).transpose(0, 1), lengths[:, None] - 1, lengths, lengths // lengths
    )
    return self.w.sum() if h.isnan().any() else loss


def train_on_own_samples(meshes):
    torch.manual_seed(0)
    lengths = torch.tensor([[2, 3, 3, 5, 3, 3], [2, 3, 3, 3, 5, 3], [2, 3, 3, 4, 4, 2]])
    batches = [(torch.randn(6, 8, 6).double(), each) for each in lengths]
    batches[1][0][3, 0, 0] = torch.nan
    for mesh in map(apir.Mesh.parse, meshes):
        own = slice(3 * mesh.rank, 3 * mesh.rank + 3) if "dp" in mesh else slice(None)
        local = [apir.from_local((x[own], each[own]), mesh) for x, each in batches]
        torch.manual_seed(0)
        expected = train(Apply(reads_everything), batches)
        torch.manual_seed(0)
        assert_same(train(apir.compile(Apply(reads_everything), mesh), local), expected)


@pytest.mark.slow
def test_ranks_that_have_only_their_own_samples_choose_alike():
    run_in_processes(train_on_own_samples, 2, ["dp=2"])


@pytest.mark.slow
def test_stages_choose_alike_on_an_imitation_of_nccl():
    run_on_nccl(train_on_own_samples, 2, ["pp=2"])


def plan_for_own_samples():
    torch.manual_seed(0)
    x, lengths, mesh = torch.randn(4, 5, 6).double(), torch.tensor([2, 3, 4, 2]), apir.Mesh(dp=2)
    model = Apply(lambda self, x, lengths: self.linear(x[:, : lengths.max()]).sum())
    expected = model(x, lengths)
    own = [each.chunk(2)[mesh.rank] for each in (x, lengths)]
    with mock.patch.object(apir.Cluster, "measure", return_value=nominal_cluster(torch.device("cpu"), 2)):
        assert_same(apir.compile(model, "auto")(*apir.from_local(own, mesh)), expected)


@pytest.mark.slow
def test_one_rank_plans_with_the_values_of_all():
    run_in_processes(plan_for_own_samples, 2)
