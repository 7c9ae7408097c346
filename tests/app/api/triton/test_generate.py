import json

import pytest

from stopline.app.api.triton.tensors import flatten
from tests.support.reciter import ASIDE, EOS, IDS
from tests.support.triton import OAKS, events

BRANCH = IDS["▁branch"]
WITHOUT_EOS = OAKS + " junk follows"


@pytest.mark.parametrize(
    ("fields", "text", "finish_reason", "stop_reason"),
    [
        ({}, OAKS, "stop", None),
        ({"stop_words": "", "bad_words": "", "pad_id": 2, "end_id": EOS}, OAKS, "stop", None),
        ({"stop_words": [""], "bad_words": [], "end_id": None, "max_tokens": 20.0}, OAKS, "stop", None),
        ({"stop_words": "branch"}, " Oaks have a ", "stop", "branch"),
        ({"stop_words": [["two"], [None, "."]]}, " Oaks have a branch or ", "stop", "two"),
        ({"stop": ["ave"], "parameters": {"stop_words": [""]}}, " Oaks h", "stop", "ave"),
        ({"text_input": "2", "stop_words": "\n"}, " first line", "stop", "\n"),
        ({"text_input": "3", "stop_words_list": [["hello, yes"]]}, " Well ", "stop", "hello, yes"),
        ({"text_input": "4"}, "你好。", "stop", None),
        ({"text_input": "5", "stop_token_ids": ASIDE}, " cat🐈", "stop", ASIDE),
        ({"text_input": "5", "skip_special_tokens": False}, " cat🐈<|aside|> purrs", "stop", None),
        ({"end_id": BRANCH}, " Oaks have a", "stop", BRANCH),
        ({"end_id": ASIDE}, OAKS, "stop", None),
        ({"end_id": -1, "max_tokens": 10}, WITHOUT_EOS, "length", None),
        ({"parameters": {"max_tokens": 2}}, " Oaks have", "length", None),
        ({"max_tokens": 2000, "max_completion_tokens": 1}, " Oaks", "length", None),
        ({"text_input": "<s>1", "exclude_input_in_output": False}, "<s>1" + OAKS, "stop", None),
        ({"stop_words": "ve", "include_stop_str_in_output": True}, " Oaks have", "stop", "ve"),
        ({"stop_words": "a", "min_length": 3}, " Oaks have a br", "stop", "a"),
        ({"stop_regex": "b.a"}, " Oaks have a ", "stop", "b.a"),
        ({"text_input": "8", "stop_criteria": [{"type": "json"}]}, ' {"a":[1]}', "stop", "json"),
        ({"bad_words": "branch"}, " Oaks have a else", "stop", None),
        ({"bad_words_list": [["branch"]]}, " Oaks have a else", "stop", None),
        ({"logit_bias": {str(BRANCH): -100}}, " Oaks have a else", "stop", None),
    ],
)
async def test_the_answer_is_the_same_whole_and_streamed(http, fields, text, finish_reason, stop_reason):
    body = {"text_input": "1", **fields}
    whole = (await http.generate(**body)).json()
    chunks = events(await http.generate("tensorrt_llm_bls", "generate_stream", **body, stream=True))

    assert whole["text_output"] == "".join(chunk["text_output"] for chunk in chunks) == text
    for last in (whole, chunks[-1]):
        assert (last["finish_reason"], last["stop_reason"]) == (finish_reason, stop_reason)
    assert all(chunk["text_output"] and chunk["finish_reason"] is None for chunk in chunks[:-1])
    assert [chunk["is_finished"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


async def test_the_reply_has_tritons_form(http):
    assert (await http.generate(text_input=["1"], id="mine")).json() == {
        "model_name": "ensemble",
        "model_version": "1",
        "id": "mine",
        "sequence_id": 0,
        "sequence_start": False,
        "sequence_end": False,
        "text_output": OAKS,
        "finish_reason": "stop",
        "stop_reason": None,
    }


async def test_it_takes_both_the_route_and_the_input_to_stream(http):
    assert (await http.generate(text_input="1", stream=True)).json()["text_output"] == OAKS
    assert len(events(await http.generate(route="generate_stream", text_input="1"))) == 1
    assert len(events(await http.generate(route="generate_stream", text_input="1", stream=True))) > 1


@pytest.mark.parametrize(
    ("fields", "temperature", "tritons_temperature"),
    [
        ({}, 0, 0),
        ({"top_k": 0, "top_p": 0}, 0, 0),
        ({"temperature": 0.7}, 0.7, 0),
        ({"top_k": 5}, 1, 1),
        ({"runtime_top_p": 0.5, "temperature": 2}, 2, 2),
        ({"top_k": 5, "temperature": 0}, 0, 0),
    ],
)
async def test_when_decoding_is_greedy(service, configure, fields, temperature, tritons_temperature):
    for triton_defaults in (False, True):
        await configure(triton_defaults=triton_defaults).generate(text_input="1", max_tokens=1, **fields)
    samplings = [request.sampling for request in service.group.submitted]
    assert [sampling.temperature for sampling in samplings] == [temperature, tritons_temperature]
    assert samplings[0].min_tokens == 0


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "1" + OAKS),
        ({"stream": True}, OAKS),
        ({"exclude_input_in_output": True}, OAKS),
        ({"stop_words": "branch"}, "1 Oaks have a branch"),
        ({"stop_words": "branch", "include_stop_str_in_output": False}, "1 Oaks have a "),
        ({"end_id": ASIDE, "max_tokens": 10}, "1" + WITHOUT_EOS),
    ],
)
async def test_triton_defaults(configure, fields, text):
    reply = await configure(triton_defaults=True).generate(route="generate_stream", text_input="1", **fields)
    assert "".join(chunk["text_output"] for chunk in events(reply)) == text


async def test_with_triton_defaults_the_models_own_end_id_is_still_no_stop_reason(configure):
    reply = (await configure(triton_defaults=True).generate(text_input="1", end_id=EOS)).json()
    assert (reply["text_output"], reply["stop_reason"]) == ("1" + OAKS, None)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"text_input": None}, "text_input"),
        ({"text_input": []}, "text_input"),
        ({"text_input": 123}, "text_input"),
        ({"top_k": -2}, "top_k"),
        ({"text_input": ["1", None]}, "text_input"),
        ({"text_input": "x" * 5000}, "4096"),
        ({"text_input": ["1"] * 257}, "max_prompts"),
        ({"text_input": ["1", "x" * 5000], "max_tokens": [1, 2]}, "4096"),
        ({"text_input": ["1", "2"], "beam_width": [1, 2]}, "beam_width"),
        ({"text_input": ["1"] * 9, "max_tokens": list(range(9)), "n": 128}, "max_choices"),
        ({"text_input": ["1"] * 200, "seed": list(range(200)), "stop_words": "x" * 10**5}, "max_body_size"),
        ({"num_return_sequences": 2**62}, "max_n"),
        ({"beam_width": 2**62}, "beam_width"),
        ({"input_ids": [1]}, "one input"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": [1, 2]}, "max_tokens"),
        ({"max_tokens": 1, "parameters": {"max_tokens": 2}}, "twice"),
        ({"seed": 1, "random_seed": 2}, "twice"),
        ({"min_length": "1"}, "min_length"),
        ({"stream": "false"}, "stream"),
        ({"stop_words": 7}, "stop_words"),
        ({"stop": 7}, "stop"),
        ({"stop": True, "id": "1"}, "gRPC stream"),
        ({"stop_words_list": [[5, 6, 7], [3]]}, "stop_words_list"),
        ({"stop_regex": "("}, "stop_regex"),
        ({"stop_criteria": "json"}, "stop_criteria"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"end_id": -2}, "end_id"),
        ({"end_id": 10**6}, "end_id"),
        ({"min_length": 3, "max_tokens": 2}, "min_length"),
        ({"stop_words": "x" * 2000}, "stop_words"),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "("}, "guided_decoding_guide"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"beam_width": 2, "num_return_sequences": 3}, "num_return_sequences"),
        ({"echo": True, "exclude_input_in_output": True}, "contradict"),
        ({"embedding_bias_words": ["a", "b"], "embedding_bias_weights": [1]}, "embedding_bias_weights"),
        ({"embedding_bias_words": "a", "embedding_bias_weights": 1e308}, "embedding_bias_weights"),
        ({"guided_decoding_guide_type": "regex"}, "guided_decoding_guide"),
        ({"guided_decoding_guide": "a+"}, "guided_decoding_guide_type"),
        ({"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": "{"}, "not valid JSON"),
        ({"return_context_logits": True}, "return_context_logits"),
        ({"lora_task_id": 7}, "lora_task_id"),
        ({"stop_word": "x"}, "did you mean 'stop_words'"),
        ({"parameters": {"sampling_param_temprature": 1}}, "did you mean 'sampling_param_temperature'"),
        ({"parameters": []}, "parameters"),
        ({"id": {}}, "id"),
    ],
)
async def test_a_bad_request_is_refused_before_any_event(http, served, fields, complaint):
    reply = await http.generate(route="generate_stream", **{"text_input": "1", "stream": True, **fields})
    assert reply.status_code == 400
    assert complaint in reply.json()["error"]
    await served.group.wait_until_idle()


async def test_neutral_values_pass_and_unknown_fields_are_named(http):
    neutral = {"return_context_logits": False, "lora_weights": [], "beam_width": 1, "length_penalty": 1}
    reply = await http.generate(text_input="1", user="me", colour=["red"], parameters={"mood": 1}, **neutral)
    assert reply.json()["text_output"] == OAKS
    assert reply.headers["warning"].endswith('ignored: colour, mood"')


async def test_a_batch_is_one_request_unless_its_rows_differ(http):
    alike = (await http.generate(text_input=["1", "3"], max_tokens=2)).json()
    assert (alike["text_output"], alike["batch_index"]) == ([" Oaks have", " Well hello,"], [0, 1])

    body = {"text_input": ["1", "1"], "max_tokens": [1, 20], "stop_words": [["x"], ["or", "two"]]}
    wanted = [" Oaks", " Oaks have a branch "]
    assert (await http.generate(**body)).json()["text_output"] == wanted
    streamed = ["", ""]
    for chunk in events(await http.generate(route="generate_stream", stream=True, **body)):
        streamed[chunk["batch_index"]] += chunk["text_output"]
    assert streamed == wanted


@pytest.mark.parametrize("name", ["stop_words", "stop_words_list"])
@pytest.mark.parametrize("first_row", [[], ["x"], "", "x", None])
async def test_a_rows_stop_words_leave_the_other_rows_alone(http, name, first_row):
    reply = await http.generate(text_input=["1", "1"], **{name: [first_row, ["y", "have"]]})
    assert reply.json()["text_output"] == [OAKS, " Oaks "]


async def test_each_streamed_choice_echoes_its_own_ids_once(http):
    prompts = [[IDS["1"]], [IDS["3"]]]
    body = {"input_ids": prompts, "n": 2, "max_tokens": 2, "echo": True, "stream": True}
    ids = [[[], []], [[], []]]
    for chunk in events(await http.generate("tensorrt_llm", "generate_stream", **body)):
        ids[chunk["batch_index"]][chunk["sequence_index"]] += flatten(chunk["output_ids"])
    for own, pieces in zip(ids, (["1", "▁Oaks", "▁have"], ["3", "▁Well", "▁hello,"]), strict=True):
        assert own == [[IDS[piece] for piece in pieces]] * 2


async def test_sampled_sequences_are_separate_events_and_beams_share_one(http):
    body = {"route": "generate_stream", "text_input": "1"}
    sequences = events(await http.generate(**body, num_return_sequences=2))
    assert [(each["sequence_index"], each["text_output"]) for each in sequences] == [(0, OAKS), (1, OAKS)]

    (beams,) = events(
        await http.generate(**body, beam_width=2, stream=True, stop_words="ave", return_log_probs=True)
    )
    assert beams["text_output"][0] == " Oaks h"
    assert len(set(beams["text_output"])) == 2
    assert beams["cum_log_probs"][0] > beams["cum_log_probs"][1]


async def test_log_probs_and_counts_cover_the_counted_tokens(http):
    asked = {"return_log_probs": True, "return_num_input_tokens": True, "return_num_output_tokens": True}
    body = {"text_input": "1", "stop_words": "a branch", **asked}
    whole = (await http.generate(**body)).json()
    chunks = events(await http.generate(route="generate_stream", stream=True, **body))

    assert len(whole["output_log_probs"]) == whole["num_output_tokens"] == 4
    assert sum(chunk["num_output_tokens"] for chunk in chunks) == 4
    assert whole["num_input_tokens"] == chunks[-1]["num_input_tokens"] == 3
    assert whole["cum_log_probs"] == pytest.approx(sum(whole["output_log_probs"]))
    assert chunks[-1]["cum_log_probs"] == pytest.approx(whole["cum_log_probs"], abs=1e-4)


async def test_embedding_bias_raises_each_token_of_a_word(http):
    reply = await http.generate(
        text_input="1", max_tokens=3, embedding_bias_words="z", embedding_bias_weights=500
    )
    assert reply.json()["text_output"].strip(" z") == ""


@pytest.mark.parametrize(
    ("kind", "guide", "text"),
    [
        ("regex", "yes", "yes"),
        ("ebnf_grammar", 'root ::= "no"', "no"),
        ("json_schema", json.dumps({"const": 7}), "7"),
        ("json_schema", {"const": 7}, "7"),
    ],
)
async def test_guided_decoding(http, kind, guide, text):
    reply = await http.generate(
        text_input="1", max_tokens=9, guided_decoding_guide_type=kind, guided_decoding_guide=guide
    )
    assert reply.json()["text_output"].strip() == text


async def test_explain(http):
    explanation = (await http.generate(text_input="1", stop_words="ran", explain=True)).json()["explanation"]
    assert (explanation["matched_text"], explanation["cut_text"]) == ("ran", "ranch")


async def test_the_text_form_of_tensorrt_llm(http):
    reply = await http.generate(
        "tensorrt_llm",
        text_input="1",
        sampling_param_max_tokens=9,
        sampling_param_stop=["or"],
        sampling_param_exclude_input_from_output=False,
        sampling_param_best_of=1,
        return_finish_reason=True,
        return_cumulative_logprob=True,
    )
    answer = reply.json()
    assert (answer["text_output"], answer["stop_reason"]) == ("1 Oaks have a branch ", "or")
    assert -1 < answer["cumulative_logprob"] <= 0


async def test_a_failure_in_mid_stream_is_an_error_event(http, service):
    generate = service.generate

    async def fail_after_one_delta(request):
        async for delta in generate(request):
            yield delta
            raise OSError("a secret")

    service.generate = fail_after_one_delta
    first, last = events(await http.generate(route="generate_stream", text_input="1", stream=True))
    assert first["finish_reason"] is None
    assert list(last) == ["error"]
    assert "secret" not in last["error"]


async def test_the_bos_can_be_left_out(service, http):
    await http.generate(text_input=["1", "1"], max_tokens=1, add_special_tokens=[True, False])
    with_bos, without = (request.prompt_ids for request in service.group.submitted)
    assert with_bos[1:] == without
