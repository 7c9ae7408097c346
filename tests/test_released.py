"""The documented surface: settings, flags, routes and imports. What leaves it needs an upgrade step."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import stopline
from stopline import Criterion, Piece, Stop
from stopline.app.api.registry import ModelRegistry
from stopline.app.cli.main import given_settings, parse
from stopline.app.graph.settings import Settings
from tests.support.api import ScriptedService, serving

ROOT = Path(__file__).parents[1]
RELEASED = json.loads((ROOT / "tests/released.json").read_text())


def test_every_setting_is_listed():
    assert RELEASED["settings"].keys() == Settings.model_fields.keys()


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


async def test_every_route_is_listed_and_stays():
    """Each gives its own status to an empty request."""
    found = {}
    async with serving(ModelRegistry.of(ScriptedService())) as api:
        for route in RELEASED["routes"]:
            method, path = route.split()
            path = path.replace("{model:path}", "scripted").replace("{rest:path}", "status")
            reply = await api.http.request(method, path, content=b"{}" if method == "POST" else None)
            found[route] = reply.status_code
        paths = (await api.http.get("/openapi.json")).json()["paths"]
    assert found == RELEASED["routes"]
    described = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    assert described - {route.replace(":path", "") for route in found} == set()


def test_the_package_has_the_names_that_the_manual_lists():
    table = (
        (ROOT / "docs/reference/handle.md")
        .read_text()
        .partition("| `from stopline import` |")[2]
        .split("\n\n")[0]
    )
    names = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]+", table, re.MULTILINE)))
    assert sorted(names) == sorted(stopline.__all__)
    assert all(callable(getattr(stopline, name)) for name in names)


def test_a_criterion_has_the_members_that_the_manual_lists():
    manual = (ROOT / "docs/reference/stops.md").read_text()
    fields = [f"{kind.__name__}.{name}" for kind in (Piece, Stop) for name in kind.__struct_fields__]
    assert re.findall(r"^\| `((?:Piece|Stop)\.\w+)`", manual, re.MULTILINE) == fields
    table = manual.partition("| Member |")[2].split("\n\n")[0]
    members = {name for name in vars(Criterion) if not name.startswith("_")}
    assert set(re.findall(r"^\| `(\w+)", table, re.MULTILINE)) == members | {"__init__"}


def run(code, folder):
    """In a fresh Python, whose own folder comes before an install."""
    command = [sys.executable, "-c", f"import sys; sys.path[:1] = ['', {str(ROOT)!r}]\n{code}"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_app_build_is_ours_and_a_projects_modules_below_app_are_its_own(tmp_path):
    (tmp_path / "app/api").mkdir(parents=True)
    (tmp_path / "app/api/routes.py").write_text("owner = 'theirs'")
    code = "import stopline, app.api.routes; print(app.build is stopline.build, app.api.routes.owner)"
    assert run(code, tmp_path) == ["True", "theirs"]


@pytest.mark.parametrize("has_init", [True, False])
def test_a_project_keeps_its_own_app_and_deployments(tmp_path, has_init):
    (tmp_path / "app.py").write_text("from stopline import build, Criterion\nowner = 'theirs'")
    (tmp_path / "deployments").mkdir()
    (tmp_path / "deployments/config.py").write_text("owner = 'theirs'")
    if has_init:
        (tmp_path / "deployments/__init__.py").touch()
    code = """
import app, deployments.config, stopline.deployments.messages.config, stopline.app.graph.settings
print(app.owner, deployments.config.owner, stopline.deployments.messages.config.Limits.__name__)
"""
    assert run(code, tmp_path) == ["theirs", "theirs", "Limits"]
