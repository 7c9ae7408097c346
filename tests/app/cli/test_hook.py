"""stopline.pth, which Python runs at every start in an environment that has Stopline."""

import sys

import pytest


@pytest.mark.parametrize(
    ("command", "config", "is_hooked"),
    [
        ("/bin/serve run CONFIG", "import_path: stopline:build", True),
        ("/bin/serve run --address auto CONFIG", "import_path: 'app:build'", True),
        ("/bin/serve run CONFIG", "# holds stopline\nimport_path: mine:build", True),
        ("/bin/serve run CONFIG", "import_path: theirs:app", False),
        ("/bin/serve run theirs:app", "", False),
        ("/bin/serve deploy CONFIG", "import_path: stopline:build", False),
        ("/bin/other run CONFIG", "import_path: stopline:build", False),
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_only_serve_run_of_a_config_that_names_stopline_is_touched(
    command, config, is_hooked, tmp_path, monkeypatch, pytestconfig
):
    (file := tmp_path / "config.yaml").write_text(config)
    hooks = []
    monkeypatch.setattr(sys, "argv", [str(file) if word == "CONFIG" else word for word in command.split()])
    monkeypatch.setattr(sys, "addaudithook", hooks.append)
    exec((pytestconfig.rootpath / "stopline.pth").read_text(), {})
    assert len(hooks) == is_hooked
