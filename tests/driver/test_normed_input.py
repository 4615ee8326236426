from models import Residual, Stack, rows
from torch import nn
from training import assert_mesh_changes_nothing, train


def test_batch_norm_of_an_input_that_takes_no_gradient():
    assert_mesh_changes_nothing(lambda parallel: train(parallel(Stack(nn.BatchNorm1d(6), Residual())), rows(5)), "dp=2")
