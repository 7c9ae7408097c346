"""What the general model sees in an architecture, and what it refuses."""

import pytest
import torch
from transformers.models.granite import modeling_granite as granite

from benchmarks.tiny_configs import MAX_SEQ_LEN, save_random_model
from stopline.deployments.engine.pytorch.loading import check
from stopline.deployments.engine.pytorch.runner import load_model
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model import transformers_compat
from tests.support.tiny_models import make_spec


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_random_model("granite", folder := tmp_path_factory.mktemp("granite"), num_hidden_layers=1)
    return folder


def change_arguments(monkeypatch, module_class, change):
    forward = module_class.forward
    monkeypatch.setattr(
        module_class, "forward", lambda self, *rest, **keywords: forward(self, *rest, **change(keywords))
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda given: given | {"novel_bias": torch.ones(1)}, "its attention takes the option novel_bias"),
        (lambda given: given | {"is_causal": False}, "it is not a causal decoder"),
        (lambda given: given | {"attention_mask": given["attention_mask"] + 0}, "it makes or edits its own"),
    ],
)
def test_attention_that_we_do_not_know_is_refused(folder, monkeypatch, change, reason):
    change_arguments(monkeypatch, granite.GraniteAttention, change)
    with pytest.raises(StartupError, match=f"cannot serve granite: {reason}"):
        load_model(make_spec(folder))


@pytest.mark.parametrize("strength", [1, 0.01])
def test_state_that_cannot_be_observed_fails_the_start_up_check(folder, monkeypatch, strength):
    forward = granite.GraniteMLP.forward
    monkeypatch.setattr(
        granite.GraniteMLP, "forward", lambda self, x: forward(self, x + strength * x.cumsum(dim=1))
    )
    with pytest.raises(StartupError, match="paged path and the model's plain forward disagree"):
        load_model(make_spec(folder))


def test_the_start_up_check_allows_for_a_models_own_sensitivity_to_rounding(folder, monkeypatch):
    monkeypatch.setattr(check, "EXACT_TOLERANCE", 0)
    assert load_model(make_spec(folder)).description.startswith("granite")


def test_an_old_transformers_is_named(folder, monkeypatch):
    monkeypatch.setattr(transformers_compat, "version", lambda name: "4.57.3")
    with pytest.raises(StartupError, match=r"needs transformers 5 .* 4\.57\.3"):
        load_model(make_spec(folder))


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("recurrent_gemma", "keep state outside transformers' cache"),
        ("bloom", "do not use transformers' att"),
    ],
)
def test_layers_that_go_their_own_way_are_refused_even_where_rounding_would_hide_it(
    tmp_path, model_type, reason
):
    save_random_model(model_type, tmp_path)
    with pytest.raises(StartupError, match=reason):
        load_model(make_spec(tmp_path, quantization="int8"))


def test_dynamic_rotary_scaling_is_refused_beyond_the_trained_length(tmp_path):
    rotary = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    save_random_model("llama", tmp_path, num_hidden_layers=1, rope_parameters=rotary)
    with pytest.raises(StartupError, match=f"set max_seq_len={MAX_SEQ_LEN} or less"):
        load_model(make_spec(tmp_path, 2 * MAX_SEQ_LEN))
