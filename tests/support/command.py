"""Runs `stopline serve` as a shell would: from a script, in a process group of its own."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.cluster import Server, free_port
from tests.support.processes import is_alive
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]


class Command(Server):
    def __init__(self, folder, arguments, *, preamble="", tracer=(), **environment):
        self.port, self.grpc_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        script = folder / "bin" / "stopline"
        script.parent.mkdir()
        script.write_text(f"{preamble}\nfrom stopline.app.cli.main import main\nraise SystemExit(main())")
        self._output = folder / "output"
        import_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        ports = ["--port", str(self.port), "--grpc-port", str(self.grpc_port)]
        with self._output.open("w") as output:
            self.process = psutil.Popen(
                [*tracer, sys.executable, script, "serve", *ports, *arguments],
                cwd=folder,
                env={**os.environ, "PYTHONPATH": import_path, **environment},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._output.read_text()

    def wait_to_print(self, text):
        wait_for(lambda: text in self.output or not is_alive(self.process), timeout_s=240, what=text)
        assert text in self.output, self.output

    def signal_group(self, number):
        """What a terminal does for Ctrl-C."""
        os.killpg(self.process.pid, number)

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def folders(self):
        """The children's temporary folders."""
        names = set()
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                names.add(process.environ().get("TMPDIR", ""))
        return [Path(name) for name in names if Path(name).name.startswith("stopline-")]

    def close(self):
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait()
