import hashlib
import http.server
import json
import shutil
import threading

import pytest
from huggingface_hub import constants

from stopline.deployments.config import ModelConfig
from stopline.deployments.errors import StartupError
from stopline.deployments.model.files import fingerprint_weights, locate, locate_tokenizer, resolved_revision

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
    """Serves one repository under any name. Its errors are bare statuses, without the hub's headers."""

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
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha1(name.encode()).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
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
    server.listing_status = server.absent_status = 404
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


@pytest.mark.parametrize(("listing", "absent"), [(200, 404), (404, 404), (501, 404), (403, 403)])
def test_fetches_only_what_is_needed_from_one_commit(mirror, listing, absent):
    mirror.listing_status, mirror.absent_status = listing, absent
    folder = locate(ModelConfig(model="a/b", revision="v1"), weights=True)
    assert names_in(folder) - {"odd.tiktoken"} == set(NEEDED)
    unpinned = {path for path in mirror.asked if "/a/b/" in path and COMMIT not in path}
    assert unpinned == {"/a/b/resolve/v1/config.json"}
    trusting = ModelConfig(model="a/b", revision="v1", trust_remote_code=True)
    assert names_in(locate(trusting, weights=False)) == {*NEEDED, *CODE}


def test_a_failed_download_does_not_pass_for_an_absent_file(mirror):
    mirror.statuses["generation_config.json"] = 400
    with pytest.raises(StartupError, match=r"cannot download generation_config\.json"):
        locate(ModelConfig(model="a/b"), weights=False)


def test_one_file_of_weights_beside_a_stale_index(mirror):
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


def test_revision_is_not_applied_to_a_separate_tokenizer(mirror):
    mirror.files = {"tokenizer.json": "{}"}
    folder = locate_tokenizer(ModelConfig(model="a/b", revision="v1", tokenizer="c/d"))
    assert names_in(folder) == {"tokenizer.json"}
    assert "/c/d/resolve/main/tokenizer.json" in mirror.asked


def test_offline_with_the_resolved_commit(monkeypatch):
    config = ModelConfig(model=SMALL_MODEL)
    folder = locate(config, weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    pinned = ModelConfig(model=SMALL_MODEL, revision=resolved_revision(config, folder))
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


def test_fingerprint_is_equal_for_copies_only(tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "model.safetensors").write_bytes(bytes(2**21))
    second = shutil.copytree(first, tmp_path / "second")
    assert fingerprint_weights(first) == fingerprint_weights(second)
    (second / "model.safetensors").write_bytes(bytes(2**20) + b"\1" * 2**20)
    assert fingerprint_weights(first) != fingerprint_weights(second)
