"""A rank under the launcher. Rank 0 binds the launcher's address only now, well after it was chosen."""

from multiprocessing.connection import Listener

from mpi4py import MPI

from .executor import serve
from .llm import launcher_address


def _await_task():
    with Listener(launcher_address()) as listener:
        while True:
            connection = listener.accept()
            try:
                return connection, connection.recv()
            except (EOFError, ConnectionError):  # not the library's client
                connection.close()


world = MPI.COMM_WORLD
connection, task = _await_task() if world.rank == 0 else (None, None)
serve(connection, task, world)
