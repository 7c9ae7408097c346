"""The Triton kernel of quantized weights, against the widened weights."""

from unittest import mock

import pytest
import torch

from stopline.deployments.engine.pytorch.layers.plain import Kernels
from stopline.deployments.engine.pytorch.loading.pretrained import build_skeleton, load_module
from stopline.deployments.engine.pytorch.network.checkpoint import open_tensors
from stopline.deployments.engine.pytorch.quantized.checkpoint import QuantizedCheckpoint
from stopline.deployments.engine.pytorch.quantized.matrix import CodeType
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.engine.pytorch.support.scheme import read_scheme
from tests.support.cuda import DEVICE, DTYPES
from tests.support.quantized import random_matrix, save_quantized
from tests.support.tiny_models import make_spec


@pytest.mark.parametrize("kind", CodeType)
def test_every_code_and_odd_sizes(kind):
    from stopline.deployments.engine.pytorch.quantized.gpu import GpuProduct

    dtype = DTYPES[kind % len(DTYPES)]
    for groups, num_rows in ((torch.arange(150) // 64, 3), (torch.randperm(40) // 16, 70)):
        matrix, x = random_matrix(kind, 40, groups), torch.randn(num_rows, len(groups)).to(dtype)
        found, expected = GpuProduct(DEVICE, matrix.pack())(x.to(DEVICE)).cpu(), x.float() @ matrix.widen().T
        assert (found - expected).norm() < max(1e-5, torch.finfo(dtype).eps) * expected.norm()


def test_decoding_splits_the_inputs_until_a_gpu_has_enough_programs(monkeypatch):
    from stopline.deployments.engine.pytorch.quantized import gpu

    monkeypatch.setattr(gpu, "_multiply_packed", kernel := mock.MagicMock())
    product = gpu.GpuProduct(DEVICE, random_matrix(CodeType.UINT4, 4096, torch.arange(1024) // 128).pack())
    for num_rows in (1, 512):
        product(torch.empty(num_rows, 1024, device="meta"))
    assert [call.args[0] for call in kernel.__getitem__.call_args_list] == [(1, 128, 8), (9, 32, 1)]


@torch.no_grad()
def test_experts_stay_packed(tmp_path):
    save_quantized("mxfp4", tmp_path)
    on_cpu = load_model(make_spec(tmp_path, dtype="float32")).network.module.model.layers[0].mlp.experts
    skeleton = build_skeleton(tmp_path)
    checkpoint = QuantizedCheckpoint(read_scheme(tmp_path), open_tensors(tmp_path), skeleton)
    kernels = checkpoint.adapt(Kernels(DEVICE, torch.float32, torch.float32))
    experts = load_module(skeleton, checkpoint.tensors, torch.float32).model.layers[0].mlp.experts
    kernels.experts(experts)
    inputs = torch.randn(3, 64), torch.tensor([[0, 2], [2, 1], [2, 0]]), torch.rand(3, 2)
    found = experts.to(DEVICE, torch.float32)(*(each.to(DEVICE) for each in inputs))
    assert "packed in" in kernels.describe_weights() and "widened" not in kernels.describe_weights()
    torch.testing.assert_close(found.cpu(), on_cpu(*inputs), atol=1e-4, rtol=0)
