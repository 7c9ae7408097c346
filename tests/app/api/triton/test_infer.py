import gzip
import json
import zlib

import numpy as np
import pytest

from tests.support.reciter import BOS, EOS, IDS, SCRIPTS
from tests.support.triton import OAKS, texts

URL = "/v2/models/ensemble/infer"
HEADER = "Inference-Header-Content-Length"
PROMPT = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["1"]}
PROMPT_IDS = [BOS, IDS["1"]]
ANSWER_IDS = [IDS[piece] for piece in SCRIPTS["1"][:8]]


async def test_json_tensors(http):
    stop_words = {"name": "stop_words", "datatype": "BYTES", "shape": [1, 2], "data": [["zz", "have"]]}
    reply = await http.post(URL, json={"id": "7", "inputs": [PROMPT, stop_words]})
    assert reply.json() == {
        "model_name": "ensemble",
        "model_version": "1",
        "id": "7",
        "outputs": [
            {"name": name, "datatype": "BYTES", "shape": [1], "data": [text]}
            for name, text in [("text_output", " Oaks "), ("finish_reason", "stop"), ("stop_reason", "have")]
        ],
    }


async def test_parameters_stand_for_inputs(http):
    reply = await http.post(URL, json={"inputs": [PROMPT], "parameters": {"max_tokens": 1, "colour": "red"}})
    assert reply.json()["outputs"][0]["data"] == [" Oaks"]
    assert "colour" in reply.headers["warning"]


async def test_each_output_chooses_its_form(http):
    outputs = [{"name": "finish_reason", "parameters": {"binary_data": False}}, {"name": "text_output"}]
    outputs += [{"name": "cum_log_probs"}, {"name": "context_logits"}]
    reply = await http.post(
        URL, json={"inputs": [PROMPT], "outputs": outputs, "parameters": {"binary_data_output": True}}
    )
    size = int(reply.headers[HEADER])
    finish, text = json.loads(reply.content[:size])["outputs"]
    assert (finish["data"], text["parameters"]) == (["stop"], {"binary_data_size": 4 + len(OAKS)})
    assert reply.content[size + 4 :].decode() == OAKS


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
async def test_compression(http, encoding, compress):
    headers = {"Content-Encoding": encoding, "Accept-Encoding": f"br, gzip;q=0, {encoding}; q=0.5"}
    reply = await http.post(URL, content=compress(json.dumps({"inputs": [PROMPT]}).encode()), headers=headers)
    assert reply.headers["content-encoding"] == encoding
    assert reply.json()["outputs"][0]["data"] == [OAKS]


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("shape", [(1,), (1, 1)])
async def test_any_integer_type_with_or_without_the_batch_axis(http, dtype, shape):
    result = await http.infer(text_input=np.full(shape, "1", object), max_tokens=np.full(shape, 2, dtype))
    assert texts(result) == [" Oaks have"]


async def test_a_batch_with_padded_stop_words_and_our_own_fields(http):
    result = await http.infer(
        text_input=[["1"], ["8"], ["1"]],
        stop_words=[["branch", "zz"], ["", ""], ["", ""]],
        stop_criteria=[[""], ['{"type": "json"}'], [""]],
        stop_token_ids=[IDS["▁two"]],
        return_log_probs=True,
    )
    assert texts(result) == [" Oaks have a ", ' {"a":[1]}', " Oaks have a branch or"]
    assert texts(result, "stop_reason") == ["branch", "json", str(IDS["▁two"])]
    assert result.as_numpy("batch_index").tolist() == [[0], [1], [2]]
    assert result.as_numpy("output_log_probs").shape == (3, 1, 6)
    assert result.as_numpy("output_log_probs")[1, 0, 3:].tolist() == [-1, -1, -1]


@pytest.mark.parametrize(
    ("inputs", "ids"),
    [
        ({}, ANSWER_IDS),
        ({"input_ids": [[*PROMPT_IDS, -1, 0]], "input_lengths": 2}, ANSWER_IDS),
        ({"request_output_len": 2, "exclude_input_in_output": False}, PROMPT_IDS + ANSWER_IDS[:2]),
        ({"stop_words_list": [[[0], [-1]]], "bad_words_list": np.zeros((1, 2, 0), "i4")}, ANSWER_IDS),
        ({"stop_words_list": [[[9, *ANSWER_IDS[1:3]], [1, 3, -1]]]}, ANSWER_IDS[:3]),
        ({"bad_words_list": [ANSWER_IDS[:2], [2, -1]]}, [ANSWER_IDS[0], IDS["▁else"], EOS]),
        ({"embedding_bias": [[0.0, 0.0, 500.0]]}, [EOS]),
        ({"embedding_bias": [[np.finfo("f4").min, 0.0, np.finfo("f4").max]]}, [EOS]),
    ],
)
async def test_token_ids_in_and_out(http, inputs, ids):
    result = await http.infer("tensorrt_llm", **{"input_ids": [PROMPT_IDS], **inputs})
    assert result.as_numpy("output_ids").tolist() == [[ids]]
    assert result.as_numpy("sequence_length").tolist() == [[len(ids)]]


@pytest.mark.parametrize(
    "inputs",
    [
        {"input_lengths": 3},
        {"input_ids": [[BOS, 10**6]]},
        {"input_ids": [[-1]]},
        {"stop_words_list": [[[5, 6], [3, -1]]]},
        {"stop_words_list": [[[5, 6], [2, 1]]]},
        {"bad_words_list": [[[-5], [1]]]},
        {"temperature": float("nan")},
    ],
)
async def test_bad_token_ids(http, inputs):
    with pytest.raises(ValueError, match=r"^\(400"):
        await http.infer("tensorrt_llm", **{"input_ids": [PROMPT_IDS], **inputs})


async def test_the_three_component_models_chain(http):
    prepared = await http.infer(
        "preprocessing",
        QUERY=[["say 1"], ["3"]],
        REQUEST_OUTPUT_LEN=[[2], [9]],
        STOP_WORDS_DICT=[["ab", "c"], ["", ""]],
    )
    space, a, b, c = (IDS[piece] for piece in "▁abc")
    assert prepared.as_numpy("STOP_WORDS_IDS").tolist() == [
        [[space, a, b, space, c], [3, 5, -1, -1, -1]],
        [[0] * 5, [-1] * 5],
    ]
    wiring = {
        "input_ids": "INPUT_ID",
        "input_lengths": "REQUEST_INPUT_LEN",
        "request_output_len": "REQUEST_OUTPUT_LEN",
        "stop_words_list": "STOP_WORDS_IDS",
        "bad_words_list": "BAD_WORDS_IDS",
        "embedding_bias": "EMBEDDING_BIAS",
        "end_id": "OUT_END_ID",
        "pad_id": "OUT_PAD_ID",
    }
    made = await http.infer(
        "tensorrt_llm", **{name: prepared.as_numpy(source) for name, source in wiring.items()}
    )
    decoded = await http.infer(
        "postprocessing",
        TOKENS_BATCH=made.as_numpy("output_ids"),
        SEQUENCE_LENGTH=made.as_numpy("sequence_length"),
    )
    assert texts(decoded, "OUTPUT") == ["Oaks have", "Well hello, yes please"]


@pytest.mark.parametrize(("words", "text"), [([], OAKS), (["two", "branch"], " Oaks have a ")])
async def test_litellm_sends_a_whole_list_as_one_element(http, words, text):
    inputs = [
        {"name": name, "shape": [1], "datatype": "BYTES", "data": [value]}
        for name, value in {"text_input": "1", "stop_words": words}.items()
    ]
    reply = await http.post("/v2/models/ensemble/infer", json={"inputs": inputs})
    assert reply.json()["outputs"][0]["data"] == [text]


async def test_preprocessing_spreads_a_words_bias_over_its_tokens(http, service):
    result = await http.infer(
        "preprocessing", QUERY="1", EMBEDDING_BIAS_WORDS="zz", EMBEDDING_BIAS_WEIGHTS=2.5
    )
    (bias,) = result.as_numpy("EMBEDDING_BIAS")
    assert (len(bias), bias[IDS["z"]], bias[IDS["y"]]) == (service.model.vocab_size, 2.5, 0)


@pytest.mark.parametrize("lengths", [[[3]], [[1, 1, 1]], [[-1]]])
async def test_postprocessing_checks_the_lengths(http, lengths):
    with pytest.raises(ValueError, match="SEQUENCE_LENGTH"):
        await http.infer("postprocessing", TOKENS_BATCH=[[PROMPT_IDS]], SEQUENCE_LENGTH=lengths)


@pytest.mark.parametrize(
    ("change", "tail", "complaint"),
    [
        ({"shape": [2**40, 2**40]}, b"", "max_tensor_elements"),
        ({"shape": [0, 2**40], "data": []}, b"", "max_tensor_elements"),
        ({"shape": [1] * 9}, b"", "at most 8"),
        ({"shape": [-1]}, b"", "shape"),
        ({"shape": [2]}, b"", "1 elements"),
        ({"datatype": "STRING"}, b"", "datatype"),
        ({"data": None}, b"", "either data"),
        ({}, b"extra", "belong to no input"),
        ({"data": None, "parameters": {"binary_data_size": 9}}, b"short", "5 are left"),
        ({"data": None, "parameters": {"binary_data_size": 5}}, b"\xff\xff\xff\xff1", "not 1 BYTES"),
        ({"data": None, "parameters": {"binary_data_size": 5}}, b"\x01\0\0\0\xff", "UTF-8"),
        ({"parameters": {"shared_memory_region": "mine"}}, b"", "shared_memory_region"),
    ],
)
async def test_a_malformed_tensor(http, change, tail, complaint):
    head = json.dumps({"inputs": [PROMPT | change]}).encode()
    reply = await http.post(URL, content=head + tail, headers={HEADER: str(len(head))})
    assert reply.status_code == 400
    assert complaint in reply.json()["error"]


@pytest.mark.parametrize("length", ["-1", "1e3", "", "9999", "9" * 5000])
async def test_a_wrong_header_length(http, length):
    reply = await http.post(URL, json={"inputs": [PROMPT]}, headers={HEADER: length})
    assert (reply.status_code, HEADER in reply.json()["error"]) == (400, True)


async def test_an_unknown_output(http):
    reply = await http.post(URL, json={"inputs": [PROMPT], "outputs": [{"name": "text"}]})
    assert (reply.status_code, "text_output" in reply.json()["error"]) == (400, True)
