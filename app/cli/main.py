"""Reads the command line. It imports neither Ray nor torch, so that help and refusals come at once."""

import argparse
import sys
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NoReturn

from pydantic import ByteSize
from pydantic.fields import FieldInfo

from stopline.app.cli.admin.client import DEFAULT_URL
from stopline.app.cli.config_file import read_config
from stopline.app.cli.local_ray import DEFAULTS
from stopline.app.cli.simulation.flags import SIMULATED, add_plan_flags, add_simulate_flags
from stopline.app.graph.settings import API_KEY_VARIABLE, GROUPS, Settings
from stopline.app.graph.vllm_names import ALIASES, DTYPES, SHORT_FLAGS, advise
from stopline.deployments.messages.config import EngineConfig, ModelConfig
from stopline.deployments.messages.errors import StartupError

_ADDRESSES = {"host": "127.0.0.1", "port": 8000, "grpc_port": 8001}
_CONFIG_HELP = "A YAML file of settings. Flags override it."
_WITH_SETTINGS = ("serve", "simulate", "plan")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"stopline: {message}; see `{self.prog} --help`\n")


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    try:
        if options.command == "check":
            from stopline.app.cli.check.run import check

            return check(options.url, options.model, options.prompt)
        if options.command == "status":
            from stopline.app.cli.admin.status import show_status

            return show_status(options.url, options.json)
        if options.command == "apply":
            from stopline.app.cli.admin.apply import apply

            return apply(options.file, options.url, options.dry_run)
        if options.command in _WITH_SETTINGS:
            _add_config_file(options)
        if options.command == "simulate":
            from stopline.app.cli.simulation.simulate import run_simulate

            return run_simulate(options, given_settings(options))
        if options.command == "plan":
            from stopline.app.cli.simulation.plan import run_plan

            return run_plan(options, given_settings(options))
        if options.command == "serve" and options.dry_run:
            from stopline.app.cli.dry_run import dry_run

            return dry_run(given_settings(options))
        if options.command == "batch":
            from stopline.app.cli.batch.command import BatchPaths, batch

            paths = BatchPaths.choose(options.input, options.output, options.errors)
            return batch(paths, options.url, given_settings(options), options.concurrency, options.verbose)
        if options.command == "doctor":
            from stopline.app.cli.doctor import doctor

            model = Settings.parse(given_settings(options)).part(ModelConfig) if "model" in options else None
            return doctor(EngineConfig(rank_python=options.rank_python), model)
        from stopline.app.cli.serve.addresses import Addresses
        from stopline.app.cli.serve.command import serve

        return serve(
            given_settings(options), Addresses(options.host, options.port, options.grpc_port), options.verbose
        )
    except StartupError as error:
        print(f"stopline: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="stopline", description="An LLM server whose answers start and end where you asked."
    )
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="{serve,batch,status,apply,simulate,plan,check,doctor}"
    )
    _add_serve_flags(
        commands.add_parser(
            "serve",
            help="serve a model on this machine",
            usage="stopline serve [--model MODEL] [options]",
            description=f"Serves a model over HTTP and gRPC. Set {API_KEY_VARIABLE} to require an API key.",
            allow_abbrev=False,
        )
    )
    _add_batch_flags(
        commands.add_parser(
            "batch",
            help="run a file of requests, in OpenAI's batch format",
            usage="stopline batch IN.jsonl OUT.jsonl [--url URL | --model MODEL [serve's options]]",
            description="Runs a file of requests. Run it again to go on, and to retry the lines that failed.",
            allow_abbrev=False,
        )
    )
    _add_admin_commands(commands.add_parser)
    _add_simulation_commands(commands.add_parser)
    check = commands.add_parser("check", help="test a running server on its own model")
    check.add_argument("url", metavar="URL", help=f"The server. Its key, if any, goes in {API_KEY_VARIABLE}.")
    check.add_argument("--model", help="Which of its models. Default: the first.")
    check.add_argument("--prompt", help="A text that the model is sure how to continue. Default: a list.")
    doctor = commands.add_parser("doctor", help="check that this machine can serve, and say what to fix")
    doctor.add_argument("--rank-python", help=Settings.model_fields["rank_python"].description)
    _add_setting_flags(doctor, "With --model, also show how that model writes", ModelConfig.model_fields)
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        own_flags = vars(options).keys() - {"command", "trace"}
        hint = _suggest(unknown[0], own_flags) if options.command in (*_WITH_SETTINGS, "batch") else ""
        commands.choices[options.command].error(f"unknown argument {unknown[0].partition('=')[0]!r}{hint}")
    return options


def given_settings(options: argparse.Namespace) -> dict[str, Any]:
    """As strings, like those of `serve run`: `Settings` alone judges them."""
    given = {name: value for name, value in vars(options).items() if name in Settings.model_fields}
    return given | {"dtype": DTYPES[given["dtype"]]} if given.get("dtype") in DTYPES else given


def _add_config_file(options: argparse.Namespace) -> None:
    """Flags come before the file, and that before the defaults."""
    settings, addresses = read_config(options.config) if options.config else ({}, {})
    if unknown := settings.keys() - Settings.model_fields.keys():
        Settings.parse({name: settings[name] for name in unknown})  # which refuses them, with advice
    flags = {name: value for name, value in vars(options).items() if value is not None}
    vars(options).update(_ADDRESSES | addresses | settings | flags)


def _add_admin_commands(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    key = f"An admin's key, if it needs one, goes in {API_KEY_VARIABLE}."
    status = add_command("status", help="show a running server's models and groups")
    status.add_argument(
        "url", metavar="URL", nargs="?", default=DEFAULT_URL, help=f"The server. {key} Default: %(default)s."
    )
    status.add_argument("--json", action="store_true", help="Print all of /admin/status.")
    apply = add_command("apply", help="make a running server match a config file")
    apply.add_argument("file", metavar="FILE", help="Its settings, as for `stopline serve --config`.")
    apply.add_argument(
        "url", metavar="URL", nargs="?", help=f"The server. {key} Default: the file's host and port."
    )
    apply.add_argument("--dry-run", action="store_true", help="Say what would change and what would restart.")


def _add_simulation_commands(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    for name, usage, summary, add_flags in (
        ("simulate", "TRACE", "replay a trace on simulated groups", add_simulate_flags),
        ("plan", "{TRACE | --rate N ...}", "find the fewest groups that keep your targets", add_plan_flags),
    ):
        description = (
            f"{summary.capitalize()}. It needs no Ray, GPU or model, and takes the flags of `serve`."
        )
        usage = f"stopline {name} {usage} [options]"
        add_flags(
            parser := add_command(
                name, help=summary, usage=usage, description=description, allow_abbrev=False
            )
        )
        parser.add_argument("--config", metavar="FILE", help=_CONFIG_HELP)
        fields = Settings.model_fields
        _add_setting_flags(parser, "Settings that count here", {name: fields[name] for name in SIMULATED})
        others = {name: field for name, field in fields.items() if name not in SIMULATED}
        _add_setting_flags(parser, argparse.SUPPRESS, others)
        for name in _ADDRESSES:  # so that a command line for `serve` can be pasted
            parser.add_argument(_flag(name), help=argparse.SUPPRESS)
        _add_vllm_flags(parser)


def _add_serve_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help=_CONFIG_HELP)
    parser.add_argument("--host", help=f"The address to listen on. Default: {_ADDRESSES['host']}.")
    parser.add_argument("--port", type=_port, help=f"The HTTP port. Default: {_ADDRESSES['port']}.")
    parser.add_argument(
        "--grpc-port",
        type=_port,
        metavar="PORT",
        help=f"Triton's gRPC port. Default: {_ADDRESSES['grpc_port']}.",
    )
    parser.add_argument("--dry-run", action="store_true", help="Print how the engine would start, and exit.")
    parser.add_argument(
        "--verbose", action="store_true", help="Show every request's log lines, and Ray's own."
    )
    for title, fields in GROUPS.items():
        _add_setting_flags(parser, title, fields)
    _add_vllm_flags(parser)


def _add_batch_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN.jsonl", help="A request on each line.")
    parser.add_argument("output", metavar="OUT.jsonl", help="Gets each answer, in any order.")
    parser.add_argument("--errors", metavar="FILE", help="Gets the other lines. Default: OUT.errors.jsonl.")
    parser.add_argument("--url", help=f"A running server. Its key, if any, goes in {API_KEY_VARIABLE}.")
    parser.add_argument("--concurrency", type=_count, metavar="N", help="Most lines under way at once.")
    parser.add_argument("--verbose", action="store_true", help="Show the log of a server of its own.")
    for title, fields in GROUPS.items():
        _add_setting_flags(parser, title, fields)
    _add_vllm_flags(parser)


def _add_setting_flags(parser: argparse.ArgumentParser, title: str, fields: dict[str, FieldInfo]) -> None:
    group = parser if title == argparse.SUPPRESS else parser.add_argument_group(title)
    for name, field in fields.items():
        shape: dict[str, Any] = {"metavar": _describe_value(field)}
        if field.annotation is bool:
            shape = {"action": argparse.BooleanOptionalAction}
        text = title if group is parser else _describe(name, field)
        group.add_argument(_flag(name), default=argparse.SUPPRESS, help=text, **shape)


def _add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    aliases = [(_flag(alias), name) for alias, name in ALIASES.items()]
    for flag, name in [*aliases, *((flag, name) for name, flag in SHORT_FLAGS.items())]:
        shape: dict[str, Any] = {"nargs": "+"} if name == "served_model_names" else {}
        if Settings.model_fields[name].annotation is bool:
            shape = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(flag, dest=name, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **shape)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _describe_value(field: FieldInfo) -> str:
    kinds = {field.annotation, *typing.get_args(field.annotation)}
    if typing.get_origin(field.annotation) is Literal:
        return "{" + ",".join(typing.get_args(field.annotation)) + "}"
    if typing.get_origin(field.annotation) in (tuple, dict):
        return "VALUE"
    return "SIZE" if ByteSize in kinds else "N" if kinds & {int, float} else "VALUE"


def _describe(name: str, field: FieldInfo) -> str:
    default = DEFAULTS.get(name, field.default)
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif isinstance(default, ByteSize):
        default = default.human_readable()
    text = field.description if default in (None, (), {}) else f"{field.description} Default: {default}."
    return str(text).replace("%", "%%")


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)


def _suggest(argument: str, own_flags: Iterable[str]) -> str:
    name, equals, _ = argument.lstrip("-").partition("=")
    if name.replace("_", "-") == "api-key":
        return f" (set the key in {API_KEY_VARIABLE}: other users can read a command line)"
    if not (equals or argument.startswith("-")):
        return f" (did you mean --model {argument}?)"
    names = [*Settings.model_fields, *own_flags]
    advice = advise(name.replace("-", "_"), names, _flag)
    return f" ({advice})" if advice else ""
