import pytest

from stopline.app.cli import main
from stopline.app.cli.config_file import read_config
from stopline.app.cli.serve import command
from stopline.deployments.messages.errors import StartupError

CLEAN = "model: m\nmax_seq_len: 8\nport: 9000\n"


@pytest.fixture
def write(tmp_path):
    def write(content):
        (tmp_path / "fleet.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / "fleet.yaml")

    return write


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "---\r\n# ours\r\n\r\n" + CLEAN.replace("\n", "  \r\n"),
        "model: m\nmax-model-len: 8\nport: '9000'",
        '{\n\t"model": "m",\n\t"max_seq_len": 8,\n\t"port": 9000\n}',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, content):
    assert read_config(write(content)) == ({"model": "m", "max_seq_len": 8}, {"port": 9000})


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("# nothing yet\n", "no settings"),
        ("{}", "no settings"),
        ("- m", "a line 'setting: value'"),
        ("model: a\n\nmodel: b", "line 3: model is given twice"),
        ("max_seq_len: 1\nmax-model-len: 2", "max_seq_len is given twice"),
        ("models:\n\t- a", "line 2"),
        ("model: !env MODEL", "line 1"),
        ("port: http", "not a port"),
        ("applications: []", "serve deploy"),
        (b"model: \xff\xfe\xfd", "not text"),
        ("a: &a [*a]", "nested without end"),
        ("a: &a [" + "x" * 9999 + "]\nb: &b [" + "*a," * 99 + "]\nc: [" + "*b," * 99 + "]", "too large"),
    ],
    ids=range(12),
)
def test_a_wrong_file_is_refused_with_its_name_and_the_cause(write, content, reason):
    with pytest.raises(StartupError, match=f"fleet.yaml: .*{reason}"):
        read_config(write(content))


def test_flags_override_the_file(write, monkeypatch):
    started = []
    monkeypatch.setattr(command, "serve", lambda args, addresses, verbose: started.append((args, addresses)))
    main.main(["serve", "--config", write(CLEAN), "--max-seq-len", "16", "--grpc-port", "9001"])
    [(args, addresses)] = started
    assert args == {"model": "m", "max_seq_len": "16"}
    assert (addresses.host, addresses.port, addresses.grpc_port) == ("127.0.0.1", 9000, 9001)


def test_a_misspelt_key_is_not_passed_over(write, capsys):
    assert main.main(["serve", "--config", write("max_replica: 2")]) == 1
    assert "max_replicas" in capsys.readouterr().err
