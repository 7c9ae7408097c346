"""The keys file as people save it, break it and forget to fill it in."""

import asyncio

import pytest

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.key_file import read_tenants
from stopline.app.api.http.keys import KEY_EXPECTED_VARIABLE, Keys, read_operator_key
from stopline.app.graph.scaling import ingress_options
from stopline.app.graph.settings import Settings
from stopline.app.ingress.tenancy import shared_keys
from stopline.deployments.messages.errors import StartupError
from tests.support.local import RecordingMeter
from tests.support.waiting import eventually


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.yaml"


def working(keys, *offers):
    def works(offer):
        try:
            return bool(keys.identify({"x-api-key": offer}))
        except HttpError:
            return False

    return [offer for offer in offers if works(offer)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_may_be_saved_in_any_usual_way(file, encoding):
    for text in (
        "no: 0123\n",
        "no:\xa00123\n",
        "no:\t0123\t\n\t\n",
        "no:\n\tkey: 0123\t# ours\n",
        "# ours\r\nno:\r\n  key: ' 0123 '\r\n  tokens_per_minute:\r\n",
        '{"no":{"key":["0123"],"tokens_per_minute":null}}',
        '{\n\t"no": {\n\t\t"key": "0123",\n\t}\n}\n',
    ):
        file.write_bytes(text.encode(encoding))
        assert [(each.name, each.key) for each in read_tenants(file)] == [("no", ["0123"])]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("SECRET", "line 1: write a line"),
        ("a: x\nb: SECRET: y", "line 2: this is not YAML"),
        ("a:\n  key: SECRET\n\tadmin: true", "both tabs and spaces"),
        ('{\n// ours\n"a": "SECRET"}', "must begin with #"),
        ("a: SECRET\nb: SECRET", "line 2: an earlier entry"),
        ("a: SECRET\na: other", "line 2: an earlier entry"),
        ("a: {SECRET}", "fields are key, models, max_concurrent_requests"),
        ("a: {key: SECRET, name: b}", "fields are"),
        ("a: {key: SECRET, key: x}", "a field twice"),
        ("a: {key: x, tokens_per_minute: SECRET}", "tokens_per_minute: .* integer"),
        ("a:\n  key: SECRET\ntokens_per_minute: 100", "line 3: indent"),
        ("a:\n  key: SECRET\n  models:\n  # - base", "models: "),
        ("a: SECRET // ours", "has a space"),
        ("a: \u201cSECRET\u201d", "curly quote"),
        ("a: SECRET\u200b", "invisible"),
        ("a: ''", "key: .* at least 1"),
        ("a:", "key: "),
        ("'(SECRET)': x", "a name is"),
        ("a: {{ SECRET }}", "placeholder"),
        ("a: !env SECRET", "placeholder"),
    ],
)
def test_a_wrong_file_is_refused_by_line_without_quoting_it(file, text, cause):
    file.write_text(text)
    with pytest.raises(StartupError, match=cause) as refusal:
        read_tenants(file)
    assert "SECRET" not in str(refusal.value)


def test_a_placeholder_is_never_a_secret(file):
    for text in (
        *("${KEY}", "sk-${KEY:-a}", "$KEY", "sk-$KEY", "$(cat key)", "$env:KEY", "%KEY%", "${{ secrets.K }}"),
        *("{{ key }}", "{key}", "<your-key>", "<API KEY>", "os.environ/KEY", "os.getenv(KEY)", "env:KEY"),
        *("SEARCH_API_KEY", "your-api-key-here", "sk-...", "sk-xxxx", "CHANGE_ME", "None"),
    ):
        file.write_text(f"a: [fine, '{text}']")
        for arguments in ((text,), (None, file)):
            with pytest.raises(StartupError, match="placeholder"):
                Keys(*arguments)
    for secret in ("sk-0c1f6b2e", "a+b//c==", "pa$$w0rd<", "envoy-1", "eyJh.eyJz.SflK", "A1B2_C3D4"):
        file.write_text(f"a: '{secret}'")
        assert working(Keys(None, file), secret) == working(Keys(secret), secret) == [secret]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("bob: {key: k-2, tokens_per_minut: 5}", ["k-2"]),
        ("ann: {key: k-12, old_key: k-1}\nbob: [k-2]", ["k-2"]),
        ("ann: [k-12\nbob: k-2", ["k-2"]),
        ("# ann: k-1\nbob: k-2 # was k-1\n[", ["k-2"]),
        ('{\n// "ann": "k-1",\n"bob": "k-2"}', ["k-2"]),
        ('{/* "ann":\n"k-1", */ "bob": "k-2"', ["k-2"]),
        ("ann: ${KEY}\nbob: k-2", ["k-2"]),
        ("ann: k-1\nbob: {key: k-2, admin: true}\ncid: k-12\n]", ["k-1", "k-2"]),
        ("\0\0\0", []),
    ],
)
def test_a_wrong_file_takes_keys_away_and_gives_nothing(file, text, left):
    file.write_text("ann: k-1\nbob: k-2")
    keys = Keys(None, file)
    file.write_text(text)
    assert working(keys, "", "k-1", "k-2", "k-12", "${KEY}") == left
    assert not any(keys.identify({"x-api-key": key}).admin for key in left)
    assert not keys.refresh()
    file.write_text("cid: k-12")
    assert keys.refresh()
    assert working(keys, "k-1", "k-2", "k-12") == ["k-12"]


async def test_a_replica_that_starts_on_a_wrong_file_takes_the_keys_of_the_others(file, monkeypatch):
    held = {}

    async def call_coordinator(method, name, *keys):
        return held.setdefault(name, *keys) if method == "put_keys" else held.get(name)

    monkeypatch.setattr(shared_keys, "call_coordinator", call_coordinator)
    file.write_text("ann: [k-1")
    with pytest.raises(StartupError, match="not YAML"):
        await shared_keys.load_keys(str(file))
    file.write_text("ann: k-1\nbob: k-2")
    first = await shared_keys.load_keys(str(file))
    watching = asyncio.create_task(shared_keys.watch_keys(first, str(file), RecordingMeter()))
    await eventually(lambda: held)
    watching.cancel()
    assert all(not tenant.key for tenant in held[str(file)].values())
    file.write_text("bob: k-2\ncid: [k-3")
    assert working(await shared_keys.load_keys(str(file)), "k-1", "k-2", "k-3") == ["k-2"]


def test_a_node_without_the_key_that_the_graph_was_built_with_serves_nothing(monkeypatch):
    def variables():
        return ingress_options(Settings.parse({}))["ray_actor_options"]["runtime_env"]["env_vars"]

    monkeypatch.setenv("STOPLINE_API_KEY", "s3cret")
    assert "s3cret" not in str(variables())
    monkeypatch.setenv(KEY_EXPECTED_VARIABLE, variables()[KEY_EXPECTED_VARIABLE])
    assert read_operator_key() == "s3cret"
    monkeypatch.delenv("STOPLINE_API_KEY")
    with pytest.raises(StartupError, match="not where Ray was started"):
        read_operator_key()
    assert KEY_EXPECTED_VARIABLE not in variables()
