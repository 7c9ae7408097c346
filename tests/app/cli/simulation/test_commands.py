import json
import subprocess
import sys

import pytest

from stopline.app.cli.main import main
from stopline.app.cli.simulation import inputs
from stopline.deployments.fleet.traces.synthetic import make_trace

PRICES = {"base_ms": 10, "prefill_token_ms": 0.1, "decode_sequence_ms": 1}
PROFILE = ("--simulated-profile", json.dumps(PRICES))


@pytest.fixture
def trace(tmp_path):
    lines = (
        {
            "timestamp": 1000 * each.at_s,
            "input_length": 3000,
            "output_length": 9,
            "hash_ids": [0, 1, number + 2],
        }
        for number, each in enumerate(make_trace(100, 10, 1, 1).arrivals)
    )
    (path := tmp_path / "<i>.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in arguments else out + err

    return run


def test_simulate_needs_neither_ray_nor_torch(trace):
    code = "from stopline.app.cli.main import *; main(); assert not {'ray', 'torch'} & sys.modules.keys()"
    command = [sys.executable, "-c", code, "simulate", trace, "--requests", "10", "--speed", "2", "--json"]
    summary = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (summary["requests"], summary["within_targets"]) == (10, 1)
    assert summary["cached"] == pytest.approx(9 * 2048 / 30_000)
    assert 0 < summary["first_token_s"]["p50"] <= summary["first_token_s"]["p99"] < 0.1


def test_the_table_and_the_report_say_that_they_are_simulated(run, trace, tmp_path):
    report = tmp_path / "report.html"
    text = run(
        "simulate", trace, "--routing", "round-robin", "--dtype", "float16", "--port", 9, "--report", report
    )
    assert text.startswith("Simulated: <i>.jsonl at 1x on llama-8b-h100, routing round-robin")
    assert "not simulated: dtype" in text
    page = report.read_text()
    assert "Simulated: &lt;i&gt;.jsonl" in page
    assert page.count("<svg") == 6
    assert "nan" not in page


def test_plan_finds_the_fewest_groups_and_its_settings_hold(run, trace):
    plan = run("plan", trace, *PROFILE, "--speed", 2, "--json")
    flags = [
        each for name, value in plan["settings"].items() for each in (f"--{name.replace('_', '-')}", value)
    ]
    again = run("simulate", trace, *PROFILE, "--speed", 2, *flags, "--json")
    assert again["within_targets"] == plan["within_targets"] >= 0.9
    fewer = run(
        "simulate", trace, *PROFILE, "--speed", 2, "--min-replicas", plan["mixed"]["groups"] - 1, "--json"
    )
    assert fewer["within_targets"] < 0.9


def test_plan_takes_a_rate_and_says_when_to_split(run):
    load = "--rate", 3, "--prompt-tokens", 6000, "--output-tokens", 30, "--requests", 80
    text = run("plan", *load, *PROFILE, "--token-target-s", 0.015, "--first-token-target-s", 9)
    assert "Without separate prefill it takes" in text
    assert "--prefill-replicas" in text


def test_plan_takes_a_servers_step_model(run, trace, monkeypatch):
    group = {"role": "mixed", "step_model": PRICES, "kv_tokens": 2_000_000}
    group |= {"max_batch_size": 256, "max_batch_tokens": 8192}
    settings = inputs.Settings().model_dump(mode="json")
    model = {"name": "m", "task": "generate", "settings": settings, "groups": [group, {"step_model": None}]}
    monkeypatch.setattr(inputs, "call", lambda url, path: {"models": [model]})
    assert run("plan", trace, "--like", "there", "--json") == run("plan", trace, *PROFILE, "--json")
    group["step_model"] = None
    assert "send it some requests first" in run("plan", trace, "--like", "there", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("plan", "--token-target-s", 0.001), "100% of the requests get their tokens more slowly"),
        (("plan", "--max-seq-len", 100), "are longer than the 100 tokens"),
        (("plan", "--speed", 100, "--max-replicas", 2, *PROFILE), "even 2 groups would not"),
        (("plan", "--rate", 1), "either a trace, or --rate"),
        (("simulate", "--report", "/no/such/folder/r.html"), "cannot write"),
        (("simulate", "--min-replicas", "many"), "min_replicas"),
        (("simulate", "--models", '["a", "b"]'), "choose one with --model"),
    ],
)
def test_what_cannot_be_done_gets_a_reason(run, trace, arguments, message):
    assert message in run(*arguments, trace, status=1)


@pytest.mark.parametrize("flag", ["--speed=0", "--speed=nan", "--requests=1.5", "--routers=0", "--sped=2"])
def test_a_wrong_flag_is_named(capsys, flag):
    with pytest.raises(SystemExit):
        main(["simulate", "trace", flag])
    assert flag.partition("=")[0] in capsys.readouterr().err
