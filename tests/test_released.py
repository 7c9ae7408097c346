"""What programs written against a release may rely on. `released.json` only ever grows."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from stopline.app.api.fleet import Fleet
from stopline.app.cli.main import given_settings, parse
from stopline.app.graph.settings import Settings
from tests.support.api import ScriptedService, serving

ROOT = Path(__file__).parents[1]
RELEASED = json.loads((ROOT / "tests/released.json").read_text())


def test_settings_keep_their_names_and_defaults():
    assert RELEASED["settings"].items() <= Settings.parse({}).model_dump(mode="json").items()
    assert Settings.parse(RELEASED["settings"]).model_dump() == Settings.parse({}).model_dump()


def test_every_setting_keeps_its_flag():
    flags = ["--host=::1", "--port=1", "--grpc-port=2", "--verbose"]
    for name, default in RELEASED["settings"].items():
        flag = name.replace("_", "-")
        flags += [f"--{flag}", f"--no-{flag}"] if isinstance(default, bool) else [f"--{flag}=1"]
    assert given_settings(parse(["serve", *flags])).keys() == RELEASED["settings"].keys()
    assert parse(["doctor", "--rank-python=python"]).rank_python == "python"


async def test_routes_stay():
    async with serving(Fleet.of(ScriptedService())) as api:
        for route in RELEASED["routes"]:
            method, path = route.split()
            path = path.replace("{model:path}", "scripted").replace("{rest:path}", "status")
            reply = await api.http.request(method, path, content=b"{}" if method == "POST" else None)
            assert reply.status_code not in (404, 405), route


def run(code, folder, import_path=ROOT):
    """In a fresh Python, since the short names change `sys.modules`."""
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(import_path)!r})\n{code}"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_the_short_names_give_the_same_objects(tmp_path):
    code = """
import stopline, app, deployments.stop, deployments.errors, app.triton.grpc
from deployments.stop import Criterion, Piece, Stop
from stopline.app.api.triton.grpc import add_servicer
print(app.build is stopline.build, app.triton.grpc.add_servicer is add_servicer)
print((Criterion, Piece, Stop) == (stopline.Criterion, stopline.Piece, stopline.Stop))
print(deployments.errors.StartupError is stopline.StartupError)
"""
    assert run(code, tmp_path) == ["True"] * 4


@pytest.mark.parametrize("has_init", [True, False])
def test_a_project_keeps_its_own_app_and_deployments(tmp_path, has_init):
    (tmp_path / "app.py").write_text("from stopline import build, Criterion\nowner = 'theirs'")
    (tmp_path / "deployments").mkdir()
    (tmp_path / "deployments/config.py").write_text("owner = 'theirs'")
    if has_init:
        (tmp_path / "deployments/__init__.py").touch()
    code = """
import app, deployments.config, stopline.deployments.config, stopline.app.graph.settings
print(app.owner, deployments.config.owner, stopline.deployments.config.Limits.__name__)
"""
    assert run(code, tmp_path) == ["theirs", "theirs", "Limits"]


def test_the_command_runs_from_a_checkout_by_its_short_name():
    result = subprocess.run([sys.executable, "-m", "app.cli", "--help"], cwd=ROOT, capture_output=True)
    assert b"doctor" in result.stdout
