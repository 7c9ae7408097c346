"""One MPI job of engine ranks, seen from the replica that owns it. It lives and dies as a whole."""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from stopline.deployments.engine.backend import GroupSpec, Role
from stopline.deployments.engine.launchers import get_launcher
from stopline.deployments.engine.mpi import mpirun
from stopline.deployments.engine.mpi.link import Link, Report
from stopline.deployments.engine.mpi.rank_log import RankLog
from stopline.deployments.engine.mpi.worker import FOLDER_VARIABLE, SPEC_VARIABLE
from stopline.deployments.messages import Abort, Fatal, Ready, SequenceRequest, Step, Submit
from stopline.deployments.messages.config import EngineConfig, ModelConfig
from stopline.deployments.messages.control import Arrange, Arranged
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.messages.packing import Packer

_LAST_WORDS_S = 0.2  # a failing rank's reason races the closing of its socket


def make_spec(
    model: ModelConfig, engine: EngineConfig, max_seq_len: int, vocab_size: int, folder: Path
) -> GroupSpec:
    """`folder` is the group's own."""
    model = model.model_copy(update={"chat_template": None})  # can be too long for a variable
    return GroupSpec(
        model=model,
        engine=engine,
        max_seq_len=max_seq_len,
        vocab_size=vocab_size,
        link_path=str(folder / "link"),
    )


def build_call(spec: GroupSpec, hosts: mpirun.Hosts | None) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment that start the group."""
    engine, folder = spec.engine, Path(spec.link_path).parent
    launcher = get_launcher(engine.engine)
    command = launcher.command(mpirun.rank_python(engine), engine)
    exported = {
        **mpirun.rank_environment(engine),
        **launcher.environment(engine),
        FOLDER_VARIABLE: str(folder),
        SPEC_VARIABLE: spec.model_dump_json(),
    }
    return mpirun.build_call(engine, command, exported, folder, hosts)


class EngineGroup:
    """`on_broken` is called at most once, and never after `close`. The owner must then close the group."""

    description: str
    max_seq_len: int | None = None  # the backend's own

    def __init__(
        self, engine: EngineConfig, on_step: Callable[[Step], None], on_broken: Callable[[str], None]
    ) -> None:
        self._engine = engine
        self._on_step = on_step
        self._on_broken = on_broken
        self._loop = asyncio.get_running_loop()
        self._folder = Path(tempfile.mkdtemp(prefix="stopline-"))  # private to this user
        self._started: asyncio.Future[str] = self._loop.create_future()
        self._arranged: asyncio.Future[Arranged] | None = None
        self._is_over = False
        self._link: Link | None = None
        self._server: asyncio.AbstractServer | None = None
        self._process: asyncio.subprocess.Process | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._open: set[int] = set()
        self._silent_s = 0.0
        self._log = RankLog(lambda reason: self._loop.call_soon_threadsafe(self._break_soon, reason))

    @classmethod
    async def start(
        cls,
        model: ModelConfig,
        engine: EngineConfig,
        max_seq_len: int,
        on_step: Callable[[Step], None],
        on_broken: Callable[[str], None],
        hosts: mpirun.Hosts | None = None,
        vocab_size: int = 0,
        *,
        address: str | None = None,
        role: Role = "mixed",
    ) -> "EngineGroup":
        """Returns once the model is loaded. Raises `StartupError`, leaving nothing behind.

        Given its node's `address`, the group lends blocks to others.
        """
        group = cls(engine, on_step, on_broken)
        try:
            spec = make_spec(model, engine, max_seq_len, vocab_size, group._folder)
            spec.role, spec.hosts = role, hosts.addresses if hosts else [address] if address else []
            await group._launch(spec, hosts)
            group.description = await asyncio.wait_for(group._started, engine.start_timeout_s)
        except BaseException as error:
            await group.close()
            if isinstance(error, asyncio.TimeoutError):
                raise StartupError(
                    f"the engine did not load in {engine.start_timeout_s:g} s; raise start_timeout_s"
                ) from None
            raise
        group._tasks.append(asyncio.create_task(group._watch_progress()))
        return group

    @property
    def pid(self) -> int:
        """Of `mpirun`."""
        assert self._process is not None
        return self._process.pid

    def submit(self, sequences: dict[int, SequenceRequest]) -> None:
        assert self._link is not None
        self._open.update(sequences)
        self._link.send(Submit(Packer().pack(sequences)))

    def abort(self, sequence_ids: Iterable[int]) -> None:
        """Outputs that are already on their way still arrive."""
        assert self._link is not None
        if still_open := self._open.intersection(sequence_ids):
            self._open -= still_open
            self._link.send(Abort(list(still_open)))

    async def arrange(self, order: Arrange) -> Arranged:
        """For an idle backend that `loads_in_place`. Raises `StartupError` if the group breaks."""
        assert self._link is not None
        self._arranged = self._loop.create_future()
        self._link.send(order)
        timeout_s = self._engine.start_timeout_s
        late = f"the engine did not load in {timeout_s:g} s; raise start_timeout_s"
        timer = self._loop.call_later(timeout_s, self._break, late)
        try:
            result = await self._arranged
        finally:
            timer.cancel()
        self.max_seq_len = result.max_seq_len or self.max_seq_len
        return result

    async def close(self) -> None:
        """Asks a healthy group to exit, and kills whatever is left of any."""
        is_healthy = not self._is_over and self._link is not None
        self._is_over = True
        for task in self._tasks:
            task.cancel()
        processes = self._list_processes()
        if self._server is not None:
            self._server.close()
        if self._link is not None:
            self._link.close()
        try:
            if is_healthy and self._process is not None:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._process.wait(), self._engine.shutdown_timeout_s)
        finally:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            if self._process is not None:
                await self._process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)

    async def _launch(self, spec: GroupSpec, hosts: mpirun.Hosts | None) -> None:
        self._server = await self._loop.create_unix_server(self._accept, spec.link_path)
        arguments, environment = build_call(spec, hosts)
        with self._log.pipe_to(1) as stdout, self._log.pipe_to(2) as stderr:
            self._process = await asyncio.create_subprocess_exec(
                *arguments,
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self._tasks.append(asyncio.create_task(self._watch_exit(self._process)))

    def _accept(self) -> Link:
        """Any local rank may connect to report a failure. The one that reports `Ready` takes commands."""

        def on_report(report: Report) -> None:
            if self._is_over:
                return
            if isinstance(report, Step):
                self._record(report)
            elif isinstance(report, Ready):
                self._link, self.max_seq_len = link, report.max_seq_len
                self._log.is_reading = False
                self._started.set_result(report.description)
            elif isinstance(report, Arranged) and self._arranged and not self._arranged.done():
                self._arranged.set_result(report)
            elif isinstance(report, Fatal):
                self._break(report.reason)

        link = Link(Report, on_report, lambda: self._break_soon("rank 0 has gone"))
        return link

    def _record(self, step: Step) -> None:
        self._silent_s = 0.0
        for output in step.outputs:
            if output.finished or output.failure:
                self._open.discard(output.sequence)
        self._on_step(step)

    async def _watch_exit(self, process: asyncio.subprocess.Process) -> None:
        status = await process.wait()
        await asyncio.sleep(_LAST_WORDS_S)
        error = None if self._started.done() else self._log.last_exception
        cause = f" after {error}" if error else "; the ranks' own errors are in the log"
        self._break(f"mpirun exited with status {status}{cause}")

    async def _watch_progress(self) -> None:
        """Silence adds up over requests, so a hang is caught even if every client gives up sooner."""
        timeout_s = self._engine.stall_timeout_s
        tick_s = min(1.0, timeout_s / 4)
        while self._silent_s <= timeout_s:
            await asyncio.sleep(tick_s)
            if self._open:
                self._silent_s += tick_s
        self._break(f"the engine made no progress for {timeout_s:g} s (stall_timeout_s)")

    def _break_soon(self, reason: str) -> None:
        self._loop.call_later(_LAST_WORDS_S, self._break, reason)

    def _break(self, reason: str) -> None:
        if self._is_over:
            return
        self._is_over = True
        if self._arranged and not self._arranged.done():
            self._arranged.set_exception(StartupError(reason))
        if self._started.done():
            self._on_broken(reason)
        else:
            self._started.set_exception(StartupError(reason))

    def _list_processes(self) -> list[psutil.Process]:
        if self._process is None or self._process.returncode is not None:
            return []
        try:
            root = psutil.Process(self._process.pid)
            return [root, *root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []
