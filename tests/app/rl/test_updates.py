"""New weights on running groups. Every answer is held to transformers' for the version that it names."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest

from stopline.app.api import handle
from stopline.app.control.cluster import ServeCluster
from stopline.deployments.engine.pytorch import host
from stopline.deployments.engine.pytorch.config import PyTorchConfig
from stopline.deployments.fleet.tables.register import StateRegister
from stopline.deployments.messages.control import Trial
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.messages.methods import INSPECT_WEIGHTS, TRY_WEIGHTS
from tests.support.adapters import save_adapter
from tests.support.api import events, said
from tests.support.checkpoints import edit_tensors
from tests.support.waiting import eventually


@pytest.fixture(params=["in place", "rolling"])
def is_rolling(request, monkeypatch):
    if request.param == "rolling":
        monkeypatch.setattr(PyTorchConfig, "loads_in_place", False)
    return request.param == "rolling"


def versions(fleet):
    return {group.replica.weight_version for group in fleet.groups}


async def under_load(fleet, work):
    """The result, and the versions that answered meanwhile."""
    task, seen = asyncio.ensure_future(work), set()

    async def client():
        while not task.done():
            seen.add(await fleet.ask(n=2))

    await asyncio.gather(client(), client(), client())
    return await task, seen


async def test_no_request_fails_or_mixes_versions_and_no_old_kv_is_used(open_fleet, is_rolling):
    fleet = await open_fleet(2)
    assert await fleet.ask() == "default"
    reply, seen = await under_load(fleet, fleet.update("a"))
    assert reply.json()["success"] and seen <= {"default", "a"} and versions(fleet) == {"a"}
    await fleet.update("b")
    first = await fleet.complete()
    assert first["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert first["system_fingerprint"] not in (reply.json()["system_fingerprint"], fleet.model.fingerprint)
    assert await fleet.ask() == "b" == (await fleet.http.get("/get_weight_version")).json()["weight_version"]
    assert [group.num_starts for group in fleet.groups] == [3 if is_rolling else 1] * 2


async def test_weights_that_one_group_cannot_load_leave_the_old_on_all(open_fleet, is_rolling, monkeypatch):
    fleet = await open_fleet(2)
    loads, load_in = [], host.load_in

    def failing_second(context):
        loads.append(context)
        if len(loads) == 2:
            raise StartupError("this node's disk is bad")
        return load_in(context)

    monkeypatch.setattr(host, "load_in", failing_second)
    reply, seen = await under_load(fleet, fleet.update("a"))
    assert (reply.status_code, reply.json()["message"]) == (400, "this node's disk is bad")
    assert versions(fleet) == {"default"} == {await fleet.ask()}
    assert is_rolling or seen == {"default"}


async def test_the_old_weights_outlive_their_files(open_fleet, run):
    """Trainers save over their last checkpoint."""
    fleet = await open_fleet()
    await fleet.update(folder := run.copy("latest"), "a")
    edit_tensors(folder, lambda tensors: tensors.pop("model.norm.weight"))
    reply = await fleet.update(folder, "b")
    assert reply.status_code == 400 and "no tensor model.norm.weight" in reply.json()["message"]
    assert await fleet.ask() == "a"

    late = await fleet.add_group()
    await eventually(lambda: late.replica.gate.state == "failed")
    assert {await fleet.ask() for _ in range(3)} == {"a"}
    assert (await fleet.update(run.copy("latest", "b"), "b")).is_success
    assert versions(fleet) == {"b"} and late.replica.gate.is_open


async def test_a_later_group_gets_the_new_weights_after_the_coordinator_and_all_groups_are_lost(open_fleet):
    fleet = await open_fleet()
    await fleet.update("a")
    await fleet.remove_group(fleet.groups[0])
    fleet.register = StateRegister(warm_up_s=0)
    await fleet.control.read()  # as it does every two seconds
    await fleet.add_group()
    assert await fleet.ask() == "a"


async def test_groups_go_back_when_the_updater_is_lost_and_refuse_a_second_meanwhile(open_fleet):
    fleet = await open_fleet()
    [peer], loaded = fleet.engines.pool.peers, asyncio.Event()
    trial = Trial(weights=await peer.call(INSPECT_WEIGHTS, ("a", "a")))
    with peer.open(TRY_WEIGHTS, trial, lambda _: loaded.set()):
        await loaded.wait()
        asking = asyncio.create_task(fleet.ask())
        assert (await fleet.update("b")).status_code == 409
    assert await asking == "default"


async def test_without_room_for_two_copies_the_ranks_start_again(open_fleet, monkeypatch):
    fleet = await open_fleet()
    monkeypatch.setattr(host, "_HEADROOM", 1e12)
    await fleet.update("a")
    assert await fleet.ask() == "a" and fleet.groups[0].num_starts == 2


async def test_an_update_in_place_equals_a_start_with_int8_a_draft_and_an_adapter(
    open_fleet, babbler, run, tmp_path
):
    save_adapter(babbler, tmp_path / "lora", 0, target_modules=".*_proj")
    adapters = {"lora": str(tmp_path / "lora")}
    fleet = await open_fleet(quantization="int8", draft_model=str(babbler), lora_adapters=adapters)

    async def answers():
        replies = [await fleet.complete(model=name, logprobs=0) for name in (None, "lora")]
        return [reply["choices"][0]["logprobs"]["token_logprobs"] for reply in replies]

    before = await answers()
    await fleet.update("a")
    await fleet.post("/sleep")
    await fleet.post("/wake_up")
    updated = await answers()
    await fleet.remove_group(fleet.groups[0])
    await fleet.add_group()
    for old, new, started in zip(before, updated, await answers(), strict=True):
        assert new == pytest.approx(started, abs=1e-3) and new != pytest.approx(old, abs=0.1)


async def test_every_api_names_the_version(open_fleet):
    fleet = await open_fleet()
    await fleet.update("a", 7)
    chat = {"messages": said("1"), "max_tokens": 2}
    for path, body in {
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": "1", "max_output_tokens": 16, "store": False},
        "/v2/models/ensemble/generate": {"text_input": "1", "max_tokens": 2},
    }.items():
        assert (await fleet.http.post(path, json=body)).json()["weight_version"] == "7", path
        path += "_stream" * path.endswith("generate")
        first = events((await fleet.http.post(path, json=body | {"stream": True})).text)[0]
        assert first.get("message", first.get("response", first))["weight_version"] == "7", path
    assert (await handle.generate(fleet.models, chat))["weight_version"] == "7"
    assert {chunk["weight_version"] async for chunk in handle.stream(fleet.models, chat)} == {"7"}


async def test_what_is_refused_changes_nothing(open_fleet, run, tmp_path):
    fleet = await open_fleet()
    for path, fields, words in [
        (shutil.copytree(run.root / "a", tmp_path / "outside"), {}, "not a folder under weights_root"),
        ("a\0", {"weight_version": "1"}, "model_path"),
        ("a", {"trust_remote_code": True}, "trust_remote_code is not supported"),
        ("a", {"load_format": "pt"}, "load_format"),
        ("a", {"weight_version": "two\nlines"}, "weight_version"),
    ]:
        reply = await fleet.update(path, **fields)
        assert reply.status_code == 400 and words in reply.json()["message"] and not reply.json()["success"]
    for path in ("/update_weights_from_disk", "/pause", "/resume", "/sleep", "/wake_up"):
        assert (await fleet.http.post(path, headers={"origin": "http://example.com"})).status_code == 403
    for path in ("/pause?mode=stop", "/pause?modle=x", "/sleep?level=3", "/wake_up?tags=all"):
        assert (await fleet.http.post(path)).status_code == 400
    assert (await fleet.http.post("/pause", json={"model": "other"})).status_code == 400
    assert await fleet.ask() == "default"


async def test_the_manager_hands_updated_weights_to_a_revision_with_other_settings(open_fleet):
    old, new = await open_fleet(), await open_fleet(0, chat_template="{{ messages[0].content }}")
    await old.update("a")
    weights = (await old.control.read()).weights.rebase(new.model.fingerprint)
    await new.control.read()  # as an ingress replica does once it has the revision
    revision = SimpleNamespace(settings=new.settings, subgraph=SimpleNamespace(info=new.model))
    cluster = ServeCluster.__new__(ServeCluster)
    cluster.coordinator = SimpleNamespace(call=new.call_coordinator)
    await cluster.set_weights(revision, weights)
    await new.add_group()
    assert await new.ask() == "a"
    assert (await new.complete())["system_fingerprint"] != (await old.complete())["system_fingerprint"]
