"""Rank 0's side of a group: runs a backend for the replica until the replica leaves."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from stopline.deployments.engine.backend import Backend, GroupSpec, Reloader
from stopline.deployments.engine.mpi.intake import Intake
from stopline.deployments.engine.mpi.link import Command, Link, pack
from stopline.deployments.engine.mpi.outbox import Outbox
from stopline.deployments.messages import Abort, EngineStats, Fatal, Output, Ready, SequenceRequest, Step
from stopline.deployments.messages.control import Arrange
from stopline.deployments.messages.errors import ServingError, StartupError

SPEC_VARIABLE = "STOPLINE_GROUP_SPEC"
FOLDER_VARIABLE = "STOPLINE_GROUP_FOLDER"  # private, on rank 0's node
_UNWIND_S = 0.01  # for a closed backend's cancelled tasks to let go of its model

Spec = TypeVar("Spec", bound=GroupSpec)


def read_spec(kind: type[Spec]) -> Spec:
    return kind.model_validate_json(os.environ[SPEC_VARIABLE])


def report_fatal(spec: GroupSpec, reason: str) -> None:
    """Tells the replica why the group cannot go on. A rank on another node has only its log."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(spec.link_path)
        connection.sendall(pack(Fatal(reason)))


def serve(spec: GroupSpec, load: Callable[[], Backend | Reloader]) -> None:
    try:
        asyncio.run(_serve(spec, load))
    except StartupError as error:
        report_fatal(spec, str(error))
        raise SystemExit(1) from None
    except Exception as error:
        report_fatal(spec, f"{type(error).__name__}: {error}")
        raise


async def _serve(spec: GroupSpec, load: Callable[[], Backend | Reloader]) -> None:
    await BackendLoop(load()).run(spec.link_path)


class BackendLoop:
    _backend: Backend  # absent while no weights are served, and then no sequences come

    def __init__(self, loaded: Backend | Reloader) -> None:
        self._reloader = loaded if isinstance(loaded, Reloader) else None
        self._backend = loaded.open() if isinstance(loaded, Reloader) else loaded
        self._stepping: asyncio.Task[None] | None = None
        self._stats = EngineStats()
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._intake = Intake(self._submit)
        self._link = Link(Command, self._on_command, self._end)
        self._outbox = Outbox(self._link.send)

    async def run(self, link_path: str) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self._link, link_path)
        self._link.send(Ready(self._backend.description, self._backend.max_seq_len))
        self._stepping = asyncio.create_task(self._step_forever())
        try:
            await self._ended
        finally:
            if self._stepping:
                self._stepping.cancel()
        if self._stepping:
            self._backend.close()
        if self._reloader:
            self._reloader.close()

    async def _arrange(self, order: Arrange) -> None:
        assert self._reloader is not None
        try:
            if self._stepping:
                self._stepping.cancel()
                self._backend.close()
                self._stepping = None
                del self._backend
                await asyncio.sleep(_UNWIND_S)
            result = self._reloader.arrange(order)
            if order.serve is not None and not (result.error or result.lacks_room):
                self._backend = self._reloader.open()
                self._stepping = asyncio.create_task(self._step_forever())
                result = replace(result, max_seq_len=self._backend.max_seq_len)
            self._link.send(result)
        except Exception as error:
            self._end(error)

    def _end(self, error: Exception | None = None) -> None:
        if self._ended.done():
            return
        if error is None:
            self._ended.set_result(None)
        else:
            self._ended.set_exception(error)

    async def _step_forever(self) -> None:
        try:
            while True:
                step = await self._backend.step()
                self._stats = step.stats
                self._outbox.add(step)
                # A step may never suspend. The first pass of the loop polls the socket, but would resume
                # us ahead of the commands that it found; the second lets them count for the next step.
                await asyncio.sleep(0)
                await asyncio.sleep(0)
                await self._link.finish_message()
        except Exception as error:
            self._end(error)

    def _on_command(self, command: Command) -> None:
        try:
            self._outbox.flush()  # the next step may be a long one
            if isinstance(command, Abort):
                self._outbox.forget(command.sequences)
                self._intake.discard(command.sequences)
                for sequence_id in command.sequences:
                    self._backend.abort(sequence_id)
            elif isinstance(command, Arrange):
                self._arranging = asyncio.create_task(self._arrange(command))
            else:
                self._intake.add(command.packed)
        except Exception as error:
            self._end(error)

    def _submit(self, sequence_id: int, request: SequenceRequest) -> None:
        try:
            self._backend.submit(sequence_id, request)
            self._outbox.allow(sequence_id, request.hold_s)
        except ServingError as error:
            self._link.send(Step([Output(sequence_id, [], failure=error.failure)], self._stats))
        except Exception as error:
            self._end(error)
