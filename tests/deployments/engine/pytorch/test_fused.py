"""The fast path is chosen from what was loaded. These also run under the oldest transformers."""

import pytest
import torch

from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.engine.pytorch.support.architectures import ARCHITECTURES
from stopline.deployments.model.transformers_compat import has_transformers_5
from tests.support.tiny_models import CASES, make_spec, run_steps, save_checkpoint


@pytest.mark.parametrize("case", [case for case, (kind, _) in CASES.items() if kind in ARCHITECTURES])
def test_each_family_gives_transformers_logits(tmp_path, case):
    if ARCHITECTURES[CASES[case][0]].has_experts and not has_transformers_5():
        pytest.skip("experts need transformers 5")
    reference = save_checkpoint(case, tmp_path)
    model = load_model(make_spec(tmp_path))
    assert ("fused" in model.description) == (case != "llama-relu")
    torch.testing.assert_close(run_steps(model), reference, atol=5e-5, rtol=0)
