"""TRL's own client, which needs vLLM installed only for the NCCL transfer."""

import asyncio
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.api import said

vllm_client = pytest.importorskip("trl.generation.vllm_client")


async def test_trl_generates_chats_and_scores(open_fleet, babbler, run):
    fleet = await open_fleet(logprobs_mode="processed_logprobs")
    await fleet.update("a")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(run.root / "a"),
        AutoTokenizer.from_pretrained(babbler),
    )

    @torch.no_grad()
    def score(prompt, answer, temperature=1.0):
        return (
            model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] / temperature
        ).log_softmax(-1)

    def use():
        with mock.patch.object(vllm_client, "is_vllm_available", lambda: True):
            client = vllm_client.VLLMClient(fleet.url)
        with client.session:
            options = {"n": 2, "temperature": 0.7, "max_tokens": 6}
            generated = client.generate(["1 2", "3"], **options)
            chatted = client.chat([said("1"), said("2 3")], **options)
            assert client.chat([said("1")], logprobs=None)["logprobs"] is None
            return generated, chatted, client.get_sequence_logprobs([[1, 270, 271, 272]], [2])

    generated, chatted, scored = await asyncio.to_thread(use)
    assert generated["prompt_ids"] == tokenizer(["1 2", "3"])["input_ids"]
    assert chatted["prompt_ids"][1] == tokenizer.apply_chat_template(
        said("2 3"), add_generation_prompt=True, return_dict=False
    )
    for result in (generated, chatted):
        assert len(result["completion_ids"]) == 4
        for index, answer in enumerate(result["completion_ids"]):
            expected = score(result["prompt_ids"][index // 2], answer, 0.7)[range(len(answer)), answer]
            assert [each for [each] in result["logprob_token_ids"][index]] == answer
            assert [each for [each] in result["logprobs"][index]] == pytest.approx(
                expected.tolist(), abs=1e-3
            )
    expected = score([1, 270], [271, 272])
    assert torch.tensor(scored["logprobs"][0]).allclose(expected.topk(100).values, atol=1e-3)
    assert torch.tensor(scored["actual_logprobs"][0])[:, 0].allclose(expected[[0, 1], [271, 272]], atol=1e-3)
