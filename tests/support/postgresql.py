"""A real PostgreSQL, on a socket in a folder of its own."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg

_INSTALLED = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
INITDB = next((Path(each).resolve() for each in _INSTALLED if each), None)


class PostgreSQL:
    def __init__(self, folder):
        self._folder, self._numbers = folder, itertools.count()
        self._url = f"postgresql://test@/postgres?host={folder}"
        self._as_user = {"user": "nobody", "cwd": folder} if os.geteuid() == 0 else {}  # it refuses root
        if self._as_user:
            shutil.chown(folder, "nobody")
        command = [INITDB, "--no-sync", "--auth=trust", "--username=test", "--encoding=UTF8", "--no-locale"]
        subprocess.run([*command, f"{folder}/data"], check=True, capture_output=True, **self._as_user)

    def start(self):
        command = [
            INITDB.with_name("postgres"),
            "-D",
            f"{self._folder}/data",
            "-F",
            "-h",
            "",
            "-k",
            self._folder,
        ]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as_user)
        while True:
            assert self._process.poll() is None
            with contextlib.suppress(psycopg.OperationalError):
                return psycopg.connect(self._url).close()
            time.sleep(0.02)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def new_database(self):
        """A schema serves as one, and is hundreds of files less to copy."""
        name = f"store{next(self._numbers)}"
        with psycopg.connect(self._url, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self._url}&options=-csearch_path%3D{name}"


@contextlib.contextmanager
def running_postgresql():
    with tempfile.TemporaryDirectory(prefix="stopline-pg-") as folder:
        server = PostgreSQL(folder)
        server.start()
        try:
            yield server
        finally:
            server.stop()
