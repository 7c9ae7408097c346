"""Has Codex and Claude Code, by their own command lines, each run a tool through Stopline. Exits 1 if not.

Each talks to a tiny checkpoint that calls the agent's shell tool, and says that it is done once it has seen
a tool's result.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks import servers

PROMPT, COMMAND, DONE = "Write the proof.", "echo called > proof", "All done."
CALLS = {
    "codex": {"name": "exec_command", "arguments": {"cmd": COMMAND}},
    "claude": {"name": "Bash", "arguments": {"command": COMMAND}},
}
TEMPLATE = (
    "{% if tools %}<|system|>Tools: {{ tools | tojson }}<|end|>{% endif %}"
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    '<call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</call>'
    "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CODEX_CONFIG = """\
model = "codex"
model_provider = "stopline"

[model_providers.stopline]
name = "Stopline"
base_url = "{url}/v1"
"""


def write_checkpoint(folder: Path, call: dict[str, object]) -> Path:
    """Each token of the script has a dimension of its own. So has `seen`, which attention fills in."""
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool", "end")]
    written = f"<call>{json.dumps(call)}</call>"
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=2**17)
    tokenizer.add_special_tokens({"additional_special_tokens": roles, "eos_token": "<|end|>"})
    tokenizer.add_tokens([written, DONE])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    _, _, assistant, tool, end, calling, done = tokenizer.convert_tokens_to_ids([*roles, written, DONE])

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    limits = {"vocab_size": len(tokenizer), "max_position_embeddings": 2**17}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **limits, rope_theta=1e12, eos_token_id=end))
    own, other, seen, unrotated = {assistant: 0, tool: 1, calling: 2, done: 3}, 4, 5, 31
    attention, embeddings = model.model.layers[0].self_attn, model.model.embed_tokens.weight
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        embeddings[:, other] = 1
        embeddings[list(own)] = torch.eye(64)[list(own.values())]
        attention.q_proj.weight[unrotated, own[assistant]] = attention.k_proj.weight[unrotated, own[tool]] = 2
        attention.v_proj.weight[0, own[tool]], attention.o_proj.weight[seen, 0] = 1, 1
        model.lm_head.weight[calling, own[assistant]] = model.lm_head.weight[done, seen] = 5
        model.lm_head.weight[end, [own[calling], own[done]]] = 5
    model.save_pretrained(folder)
    return folder


def run_codex(program: str, url: str, home: Path) -> str:
    (home / "config.toml").write_text(CODEX_CONFIG.format(url=url))
    flags = ["--skip-git-repo-check", "--sandbox", "workspace-write"]
    return _run([program, "exec", *flags, PROMPT], home, CODEX_HOME=str(home))


def run_claude(program: str, url: str, home: Path) -> str:
    return _run(
        [program, "--print", PROMPT, "--allowedTools", "Bash"],
        home,
        ANTHROPIC_BASE_URL=url,
        ANTHROPIC_AUTH_TOKEN="unused",
        ANTHROPIC_MODEL="claude",
        ANTHROPIC_DEFAULT_HAIKU_MODEL="claude",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
    )


def _run(command: list[str], home: Path, **variables: str) -> str:
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), **variables}
    return subprocess.check_output(
        command, cwd=home, env=environment, stdin=subprocess.DEVNULL, text=True, timeout=180
    )


def check(programs: dict[str, str], url: str, folder: Path) -> bool:
    results = []
    for name, run in (("codex", run_codex), ("claude", run_claude)):
        (home := folder / f"{name}-home").mkdir()
        answer, has_run = run(programs[name], url, home).strip(), (home / "proof").exists()
        print(f"{name}: the command {'ran' if has_run else 'did not run'}, and the answer was {answer!r}")
        results.append(has_run and answer == DONE)
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in CALLS:
        parser.add_argument(f"--{name}", default=name, metavar="PROGRAM")
    programs = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as folder:
        models = [
            {"model": str(write_checkpoint(Path(folder, name), call)), "served_model_names": name}
            for name, call in CALLS.items()
        ]
        flags = ["--models", json.dumps(models), "--kv-cache-memory", "256MiB"]
        with servers.running(servers.stopline(models[0]["model"], *flags), "claude") as server:
            sys.exit(0 if check(programs, server.url, Path(folder)) else 1)


if __name__ == "__main__":
    main()
