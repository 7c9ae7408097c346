"""Whatever comes over the wire is either read or refused: nothing else may be raised."""

import contextlib
import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from stopline.app.api.http.middleware import arrive
from stopline.app.api.triton import tensors
from stopline.app.api.triton.http import infer
from stopline.app.api.triton.models import word_lists
from stopline.app.api.triton.models.batch import InputBatch
from stopline.app.api.triton.models.inputs import GenerationInputs
from stopline.app.api.triton.models.requests import make_requests
from stopline.app.api.triton.models.specs import input_specs
from stopline.app.graph.settings import Settings
from stopline.deployments.messages.errors import RequestError

SETTINGS = Settings()
LIMIT = 1000

names = st.sampled_from(list(input_specs(GenerationInputs)))
datatypes = st.sampled_from([*tensors.DATATYPES, "BF16", ""])
shapes = st.lists(st.integers(0, 3), max_size=3) | st.lists(st.integers(-(2**63), 2**63), max_size=10)
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-2, 4)
    | st.floats(-2, 2)
    | st.sampled_from(["", "a", "{}", "json"])
)
json_values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("1"), inner), max_leaves=6
)


@given(
    arrays.arrays(
        st.sampled_from(["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8"]), arrays.array_shapes(min_side=0)
    )
)
def test_numbers_survive_the_binary_form(array):
    tensor = tensors.from_binary("x", np_to_triton_dtype(array.dtype), array.shape, array.tobytes(), LIMIT)
    np.testing.assert_array_equal(np.frombuffer(tensors.to_binary(tensor), array.dtype), array.ravel())


@given(st.lists(st.text(), min_size=1))
def test_texts_are_written_and_read_as_tritonclient_does(texts):
    data = serialize_byte_tensor(np.array([text.encode() for text in texts], object)).item()
    tensor = tensors.from_binary("x", "BYTES", [len(texts)], data, LIMIT)
    assert (tensor.values, tensors.to_binary(tensor)) == (texts, data)


@settings(max_examples=300)
@given(
    datatypes,
    shapes,
    st.binary(max_size=24) | st.lists(st.sampled_from([0, 0, 0, 1]), max_size=12).map(bytes),
)
def test_any_bytes_give_as_many_elements_as_the_shape_or_are_refused(datatype, shape, data):
    with contextlib.suppress(RequestError):
        tensor = tensors.from_binary("x", datatype, shape, data, LIMIT)
        assert len(tensor.values) == np.prod(shape)
        assert len(tensors.to_binary(tensor)) == len(data)


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_infer_body_is_read_or_refused(data):
    prompt = {
        "name": "text_input",
        "datatype": "BYTES",
        "shape": [2, 1],
        "parameters": {"binary_data_size": 10},
    }
    other = {
        "name": data.draw(names),
        "datatype": "INT16",
        "shape": [2],
        "parameters": {"binary_data_size": 4},
    }
    head = json.dumps({"inputs": [prompt, other]}).encode()
    body = bytearray(head + b"\x01\0\0\0a\x01\0\0\0b" + b"\x01\0\x02\0")
    for place, new in data.draw(
        st.lists(st.tuples(st.integers(1, len(body) // 2), st.binary(max_size=2)), max_size=2)
    ):
        body[-place : -place + 1 or None] = new
    with contextlib.suppress(RequestError):
        _, values = infer.read_request(bytes(body), str(len(head)), SETTINGS)
        requests = make_requests(
            InputBatch(GenerationInputs, values, SETTINGS), arrive(), SETTINGS, can_stream=True
        )
        assert sum(len(request.prompts) for request in requests) == 2


@settings(max_examples=500)
@given(
    st.sampled_from([("text_input", "a"), ("text_input", ["a", "b"]), ("input_ids", [[1], [2]])]),
    st.lists(st.tuples(names, json_values), max_size=2),
)
def test_any_json_inputs_are_read_or_refused(prompt, others):
    with contextlib.suppress(RequestError):
        batch = InputBatch(GenerationInputs, [prompt, *others], SETTINGS)
        requests = make_requests(batch, arrive(), SETTINGS, can_stream=True)
        assert sum(len(request.prompts) for request in requests) == len(prompt[1])


@given(st.lists(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=3), min_size=1, max_size=3))
def test_word_lists_survive_their_two_rows(batch):
    packed = word_lists.pack(batch)
    rows = np.reshape(packed.values, (len(batch), -1)).tolist()
    assert [word_lists.unpack("x", row) for row in rows] == [
        tuple(tuple(word) for word in words if word) for words in batch
    ]
