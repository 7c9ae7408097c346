"""However the command ends, its children and their files go with it."""

import contextlib
import signal

import pytest

from tests.support.command import Command
from tests.support.processes import is_alive
from tests.support.waiting import wait_for

WITHOUT_RAY = """
from stopline.app.cli.serve import child, command
command.Child = lambda module, *rest: child.Child("tests.support.stubborn_child", *rest)
"""


@pytest.fixture
def command(tmp_path):
    with contextlib.closing(Command(tmp_path, [], preamble=WITHOUT_RAY)) as command:
        command.wait_to_print("Ctrl-C lets")
        yield command


@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM])
def test_a_second_signal_does_not_wait(command, first):
    family, [folder] = command.family(), command.folders()
    command.signal_group(first)
    command.wait_to_print("Ctrl-C again")
    assert command.process.poll() is None
    command.signal_group(signal.SIGINT)
    assert command.process.wait(20) == 130
    assert not any(map(is_alive, family))
    assert not folder.exists()
    assert "Traceback" not in command.output


def test_even_a_killed_command_leaves_nothing(command):
    family, [folder] = command.family(), command.folders()
    command.process.kill()
    wait_for(lambda: not folder.exists() and not any(map(is_alive, family)), timeout_s=20)


def test_the_death_of_the_server_ends_the_command(command):
    family = command.family()
    [driver] = filter(is_alive, command.process.children())
    driver.kill()
    assert command.process.wait(20) == 1
    assert command.output.endswith("stopline: the server exited with status -9; --verbose shows its log\n")
    assert not any(map(is_alive, family))
