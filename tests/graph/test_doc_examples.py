"""The manual's examples that need Ray. Their prompts are swapped for cues that the reciter answers."""

import runpy

import pytest
from ray import serve
from ray.serve._private.build_app import build_app

from tests.support.doc_pages import ROOT, find_examples, run_python

CUES = {"Machine learning is": "1", "Name three trees.": "3"}


def run_snippet(page, server):
    [code] = (
        example.code
        for example in find_examples(ROOT / "docs/reference" / page)
        if example.language == "python"
    )
    for old, new in {**CUES, "localhost:8001": server.grpc_address}.items():
        code = code.replace(old, new)
    return run_python(code)


@pytest.fixture
def compose():
    """Run from its path, its class is pickled whole, so replicas need not import it."""
    return runpy.run_path(str(ROOT / "docs/examples/compose.py"))


def test_the_handle_snippet(server):
    printed, names = run_snippet("handle.md", server)
    answer = names["answer"]
    assert (answer["text"], answer["stop_reason"]) == (" Oaks have a branch or two here", ".")
    assert printed.splitlines()[-1].strip() == "Well hello, yes please"


def test_the_grpc_snippet(server):
    printed, _ = run_snippet("triton.md", server)
    assert printed == " Oaks have a branch or two here."


def test_a_bad_request_raises_value_error_through_the_handle(server):
    request = {"prompt": "1", "temperature": -1}
    with pytest.raises(ValueError, match="temperature"):
        server.handle.generate.remote(request).result()
    with pytest.raises(ValueError, match="temperature"):
        list(server.handle.options(stream=True).stream.remote(request))


def test_a_users_application_calls_a_running_stopline(server, compose):
    try:
        headliner = serve.run(compose["Headliner"].bind(server.handle), name="headlines", route_prefix=None)
        assert headliner.write_headline.remote("Story 2").result() == "first line"
    finally:
        serve.delete("headlines")


def test_a_users_application_holds_the_whole_graph(compose, reciter):
    graph = build_app(compose["build"]({"model": str(reciter), "device": "cpu"}), name="headlines")
    assert graph.ingress_deployment_name == "Headliner"
    assert {"Ingress", "Engine"} < {stage.name for stage in graph.deployments}


async def test_the_ray_data_example_answers_each_row(server):
    """Without Ray Data's own workers, which take a minute to start. `benchmarks/ray_data.py` has them."""
    answerer = runpy.run_path(str(ROOT / "docs/examples/ray_data.py"))["Answerer"](
        "default", {"max_tokens": 40}
    )
    rows = await anext(answerer({"prompt": ["3", "long " * 9999]}))
    assert ([text.strip() for text in rows["answer"]], rows["error"][0]) == (
        ["Well hello, yes please", ""],
        "",
    )
    assert "tokens" in rows["error"][1]
