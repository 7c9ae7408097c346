"""`stopline serve`: starts the server in child processes, and sees that nothing outlives it."""

import contextlib
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stopline.app.api.http.keys import Keys, read_operator_key
from stopline.app.cli.local_ray import DEFAULTS, TRANSPORT, ray_environment
from stopline.app.cli.serve.addresses import Addresses
from stopline.app.cli.serve.child import Child
from stopline.app.cli.serve.console import DRAINING, Console, make_banner
from stopline.app.graph.settings import API_KEY_VARIABLE, Settings
from stopline.app.ingress.service import CheckedModel, FailedModel

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MAX_TEMP_LENGTH = 8  # Ray's sockets lie 94 characters below it, and a socket's path ends at 103


class StartedServer(NamedTuple):
    driver: Child
    models: list[CheckedModel | FailedModel]
    logs: Path


def serve(args: Mapping[str, Any], addresses: Addresses, verbose: bool) -> int:
    """Raises `StartupError`, or `KeyboardInterrupt` if stopped without draining."""
    addresses = addresses.resolve()
    settings = Settings.parse({**DEFAULTS, **args})
    console = Console(verbose)
    has_key = Keys(read_operator_key(), settings.api_keys_file).is_needed
    if not (addresses.is_loopback or has_key):
        console.say(
            f"Warning: anyone who can reach {addresses.http} can use this server. Set {API_KEY_VARIABLE}."
        )

    with owned_resources() as resources:
        driver, models, logs = start_server(settings, addresses, console, resources)
        try:
            print(make_banner(models, addresses, logs, has_key), flush=True)
            driver.receive()  # it says nothing more unless asked, so this ends only by an exception
        except KeyboardInterrupt:
            driver.pipe.send(None)
            console.say(DRAINING)
            driver.receive()
    return 0


def start_server(
    settings: Settings, addresses: Addresses, console: Console, resources: contextlib.ExitStack
) -> StartedServer:
    """It ends with `resources`."""
    console.step(f"Finding {', '.join(entry.model for entry in settings.entries())}")
    preparer = Child(
        "stopline.app.cli.serve.prepare",
        _make_folder(resources),
        _quiet_environment(console.is_verbose),
        sys.stderr,
    )
    resources.callback(preparer.kill)
    preparer.pipe.send((settings, str(Path.cwd())))
    preparer.receive(console.tick)

    console.step("Starting Ray")
    folder = _make_folder(resources)
    driver = Child(
        "stopline.app.cli.serve.driver", folder, _ray_environment(settings, folder), subprocess.PIPE
    )
    resources.callback(driver.kill)
    threading.Thread(target=console.relay, args=[driver.process.stdout], daemon=True).start()
    driver.pipe.send(addresses)
    models, graph = preparer.receive(console.tick)
    if not preparer.pipe.poll(1):
        console.step("Downloading the weights")
    models = preparer.receive()  # with those whose download failed
    driver.receive(console.tick)

    engines = " and ".join(sorted({model.settings.engine for model in models} - {"auto"}))
    console.step(f"Loading the {'models' if len(models) > 1 else 'model'} into the {engines} engine")
    driver.pipe.send(graph)
    driver.receive(console.tick)
    console.is_serving = True
    console.step("Ready")
    return StartedServer(driver, models, Path(settings.log_dir or folder / "ray/session_latest/logs/serve"))


@contextlib.contextmanager
def owned_resources() -> Iterator[contextlib.ExitStack]:
    """Within it, every signal to stop acts like Ctrl-C. None interrupts the clean-up."""
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    with contextlib.ExitStack() as resources:
        for number, handler in handlers.items():
            resources.callback(signal.signal, number, handler)
            if (number, handler) != (signal.SIGHUP, signal.SIG_IGN):  # as under nohup
                signal.signal(number, signal.default_int_handler)
        try:
            yield resources
        finally:
            for number in handlers:
                signal.signal(number, signal.SIG_IGN)


def _make_folder(resources: contextlib.ExitStack) -> Path:
    parent = None if len(tempfile.gettempdir()) <= _MAX_TEMP_LENGTH else "/tmp"
    folder = tempfile.TemporaryDirectory(prefix="stopline-", dir=parent, ignore_cleanup_errors=True)
    return Path(resources.enter_context(folder))


def _ray_environment(settings: Settings, folder: Path) -> dict[str, str]:
    defaults = {
        "RAY_DEDUP_LOGS": "0",  # or Ray would fold different requests' lines into one
        **TRANSPORT,
    }
    # Other users of this machine can reach loopback too, and whoever reaches Ray can run code.
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    local = ray_environment(settings.max_body_size, str(Path.cwd()))
    return {**defaults, **local, **token, "RAY_TMPDIR": str(folder)}


def _quiet_environment(verbose: bool) -> dict[str, str]:
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", "PYTHONWARNINGS": "ignore"}
    return {} if verbose else quiet
