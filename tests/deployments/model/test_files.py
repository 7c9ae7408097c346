import hashlib
import http.server
import json
import re
import threading
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_hub_download

from stopline.app.graph.preflight import settle
from stopline.app.graph.settings import Settings
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files import hub
from stopline.deployments.model.files.locating import locate, locate_tokenizer

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMIT = "c0ffee" + "0" * 34
NEEDED = {
    "config.json": "{}",
    "generation_config.json": "{}",
    "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["words.Words", null]}}',
    "chat_template.jinja": "",
    "modules.json": '[{"type": "Transformer", "path": ""}, {"type": "Dense", "path": "2_Dense"}]',
    "2_Dense/config.json": "{}",
    "2_Dense/model.safetensors": "",
    "model.safetensors.index.json": '{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}',
    "one.safetensors": "",
    "two.safetensors": "",
}
CODE = {"words.py": "from .tables import X", "tables.py": "X = 'odd.tiktoken'", "odd.tiktoken": ""}
SPARE = {"consolidated.safetensors": "", "a.bin": "", "onnx/config.json": "{}"}


class Mirror(http.server.BaseHTTPRequestHandler):
    """Serves one repository under any name. Its errors have the hub's headers only if a test adds them."""

    def do_HEAD(self):
        state = self.server
        state.asked.append(self.path)
        name = self.path.split("/", 5)[-1]
        if self.path.startswith("/api/"):
            status = state.listing_status
            content = json.dumps({"id": "a/b", "siblings": [{"rfilename": name} for name in state.files]})
        else:
            status = state.statuses.get(name, 200 if name in state.files else state.absent_status)
            content = state.files.get(name, "") + "\n"
        if state.num_outages > 0:
            state.num_outages, status = state.num_outages - 1, state.outage_status
        self.send_response(status)
        for header, value in state.error_headers.get(status, {}).items():
            self.send_header(header, value)
        self.send_header("Content-Length", str(len(content.encode())))
        self.send_header("ETag", hashlib.sha1(name.encode()).hexdigest())
        self.send_header(
            "X-Repo-Commit", asked[0] if (asked := re.findall("[0-9a-f]{40}", self.path)) else state.commit
        )
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD().encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.socket.listen(64)
    server.files, server.statuses, server.asked = NEEDED | CODE | SPARE, {}, []
    server.listing_status, server.absent_status = 200, 404
    server.commit, server.error_headers, server.num_outages = COMMIT, {}, 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    no_pauses = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})  # between the client's tries
    monkeypatch.setattr("huggingface_hub.utils._http.time", no_pauses)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("listing", "absent"), [(200, 404), (501, 404), (403, 403)])
def test_fetches_only_what_is_needed_from_one_commit(mirror, listing, absent):
    mirror.listing_status, mirror.absent_status = listing, absent
    folder = locate(ModelConfig(model="a/b", revision="v1"), weights=True)
    assert names_in(folder) - {"odd.tiktoken"} == set(NEEDED)
    unpinned = {path for path in mirror.asked if "/a/b/" in path and COMMIT not in path}
    assert unpinned == {"/a/b/resolve/v1/config.json"}
    trusting = ModelConfig(model="a/b", revision="v1", trust_remote_code=True)
    assert names_in(locate(trusting, weights=False)) == {*NEEDED, *CODE}


def test_a_failed_download_does_not_pass_for_an_absent_file(mirror):
    mirror.listing_status, mirror.statuses["generation_config.json"] = 404, 400
    with pytest.raises(StartupError, match=r"cannot download generation_config\.json"):
        locate(ModelConfig(model="a/b"), weights=False)


def test_one_file_of_weights_beside_a_stale_index(mirror):
    mirror.listing_status = 404
    del mirror.files["one.safetensors"], mirror.files["two.safetensors"]
    mirror.files["model.safetensors"] = ""
    assert (locate(ModelConfig(model="a/b"), weights=True) / "model.safetensors").is_file()


def test_a_model_that_the_mirror_lacks(mirror):
    mirror.files = {}
    with pytest.raises(StartupError, match=r"no config\.json for it \(HTTP 404\)"):
        locate(ModelConfig(model="a/b"), weights=False)


def test_a_cached_model_outlives_the_mirror(mirror):
    folder = locate(ModelConfig(model="a/b"), weights=True)
    mirror.statuses["config.json"] = 503
    mirror.asked.clear()
    assert locate(ModelConfig(model="a/b"), weights=True) == folder
    assert len(mirror.asked) == 1


retries = pytest.mark.skipif(huggingface_hub.__version__ < "1", reason="older clients try only once")


@retries
@pytest.mark.parametrize(("status", "is_begun"), [(429, True), (503, False)])
def test_a_failed_request_is_tried_again(mirror, status, is_begun):
    if is_begun:
        hf_hub_download("a/b", "config.json")
    mirror.num_outages, mirror.outage_status = 2, status
    assert names_in(locate(ModelConfig(model="a/b"), weights=True)) >= set(NEEDED)


@pytest.mark.parametrize("is_begun", [False, True])
@pytest.mark.parametrize(
    ("status", "said"),
    [
        (403, "Please enable access to public gated repositories in your fine-grained token settings"),
        (401, "Invalid credentials in Authorization header"),
        (429, "We had to rate limit your IP"),
    ],
)
def test_the_hubs_reason_is_quoted(mirror, status, said, is_begun):
    if is_begun:
        hf_hub_download("a/b", "config.json")
    mirror.num_outages, mirror.outage_status = 999, status
    mirror.error_headers[status] = {"X-Error-Message": said}
    with pytest.raises(StartupError, match=f"HTTP {status}: {said}"):
        locate(ModelConfig(model="a/b"), weights=True)


def test_only_the_hubs_entry_not_found_is_absence(mirror):
    mirror.listing_status = 404
    mirror.error_headers[404] = {"X-Error-Code": "EntryNotFound", "X-Error-Message": "Entry not found"}
    mirror.error_headers[403] = {"X-Error-Message": "Storage limit reached"}
    mirror.statuses["chat_template.jinja"] = 403
    with pytest.raises(StartupError, match=r"chat_template\.jinja .* Storage limit reached"):
        locate(ModelConfig(model="a/b"), weights=False)
    mirror.statuses.clear()
    assert names_in(locate(ModelConfig(model="a/b"), weights=True)) == set(NEEDED)


@pytest.mark.parametrize("listing", [200, 404])
def test_a_cached_commit_asks_the_hub_nothing_in_a_later_process(mirror, listing, monkeypatch):
    mirror.listing_status = listing
    folder = locate(ModelConfig(model="a/b"), weights=True)
    monkeypatch.setattr(hub, "_opened", {})
    mirror.asked.clear()
    assert locate(ModelConfig(model="a/b", revision=COMMIT), weights=True) == folder
    assert mirror.asked == []


def test_what_one_mirror_lacks_is_asked_of_another(mirror, monkeypatch):
    template = mirror.files.pop("chat_template.jinja")
    locate(ModelConfig(model="a/b"), weights=False)
    mirror.files["chat_template.jinja"] = template
    monkeypatch.setattr(hub, "_opened", {})
    monkeypatch.setattr(constants, "ENDPOINT", constants.ENDPOINT.replace("127.0.0.1", "localhost"))
    assert "chat_template.jinja" in names_in(locate(ModelConfig(model="a/b", revision=COMMIT), weights=False))


def test_a_tokenizer_and_a_draft_stay_at_their_commits(mirror, reciter):
    mirror.files = {path.name: path.read_text() for path in reciter.glob("*.json")}
    asked = Settings.parse({"model": str(reciter), "tokenizer": "c/d", "draft_model": "e/f@v1"})
    settings, info = settle(asked, has_gpus=False)
    mirror.commit = "f" * 40
    model = settings.part(ModelConfig)
    assert (
        locate_tokenizer(model).name == locate(settings.describe_draft(model), weights=False).name == COMMIT
    )
    assert settle(asked, has_gpus=False).info.fingerprint != info.fingerprint


def test_a_repositorys_folder_in_the_cache(mirror, tmp_path):
    first = locate(ModelConfig(model="a/b"), weights=True)
    mirror.commit = "f" * 40
    second = locate(ModelConfig(model="a/b", revision="v2"), weights=True)
    name = str(tmp_path / "models--a--b")
    assert locate(ModelConfig(model=name), weights=True) == first != second
    for revision in ("v2", second.name):
        assert locate(ModelConfig(model=name, revision=revision), weights=True) == second
    with pytest.raises(StartupError, match="has no snapshot of 'v3'"):
        locate(ModelConfig(model=name, revision="v3"), weights=False)
    with pytest.raises(StartupError, match="plain folder, so it has no revision 'v2'"):
        locate(ModelConfig(model=str(first), revision="v2"), weights=False)


def test_revision_is_not_applied_to_a_separate_tokenizer(mirror):
    mirror.files = {"tokenizer.json": "{}"}
    folder = locate_tokenizer(ModelConfig(model="a/b", revision="v1", tokenizer="c/d"))
    assert names_in(folder) == {"tokenizer.json"}
    assert "/c/d/resolve/main/tokenizer.json" in mirror.asked


def test_offline_with_the_resolved_commit(monkeypatch):
    config = ModelConfig(model=SMALL_MODEL)
    folder = locate(config, weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    pinned = ModelConfig(model=SMALL_MODEL, revision=folder.name)
    assert len(pinned.revision) == 40
    assert locate(pinned, weights=True) == folder


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("/no/such/folder", "is not a folder"),
        ("not a name", "neither a folder nor a hub id"),
        (__file__, "is not a folder"),
    ],
)
def test_wrong_names(model, message):
    with pytest.raises(StartupError, match=message):
        locate(ModelConfig(model=model), weights=False)


def test_incomplete_folders(tmp_path):
    config = ModelConfig(model=str(tmp_path))
    with pytest.raises(StartupError, match=r"no config\.json"):
        locate(config, weights=False)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(StartupError, match="must be safetensors"):
        locate(config, weights=True)
