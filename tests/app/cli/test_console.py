from stopline.app.cli.serve.console import Console

LOG = [
    "\x1b[36m(ServeController pid=1)\x1b[0m WARNING 2026-01-01 00:00 controller 1 -- Slow.\n",
    "\x1b[36m(ServeReplica:default:Engine pid=2)\x1b[0m INFO 2026-01-01 00:00 default_Engine a -- Ready\n",
    "\x1b[36m(ServeReplica:default:Engine pid=2)\x1b[0m ERROR 2026-01-01 00:00 default_Engine a -- Failed\n",
]


def test_only_the_stages_problems_are_shown(capsys):
    console = Console(verbose=False)
    console.is_serving = True
    console.relay(LOG)
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith(" Engine: Failed")


def test_verbose_shows_everything(capsys):
    Console(verbose=True).relay(LOG)
    assert capsys.readouterr().err == "".join(LOG)
