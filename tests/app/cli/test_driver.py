import pytest
from ray.exceptions import RayTaskError

from stopline.app.cli.serve.driver import explaining_timeouts
from stopline.app.graph.failures import find_cause
from stopline.deployments.messages.errors import StartupError


def report(last_line):
    """As Serve words it: the constructor's traceback is the message of a `RuntimeError` in a task."""
    inner = f"Traceback (most recent call last):\n    raise StartupError(reason)\n{last_line}\n"
    outer = (
        f"Traceback (most recent call last):\n    raise RuntimeError(text) from None\nRuntimeError: {inner}"
    )
    task_error = RayTaskError(
        "initialize", outer, RuntimeError(inner), proctitle="ray::Engine", pid=1, ip="127.0.0.1"
    )
    return f"Deploying application default failed: The deployment failed to start. Error:\n{task_error}"


def test_our_own_line_is_taken_from_a_failed_deployment():
    line = (
        "One sequence of 8192 tokens needs 360 MiB of KV cache, but a rank has 1 MiB: raise kv_cache_memory."
    )
    assert find_cause(report(f"stopline.deployments.messages.errors.StartupError: {line}")) == line


def test_any_other_failure_gives_its_innermost_error():
    assert find_cause(report("OSError: No space left")) == "OSError: No space left (--verbose shows the log)"
    assert find_cause("The actor died.\nDetails") == "The actor died. (--verbose shows the log)"


@pytest.mark.parametrize(
    "error",
    [
        Exception("The current node timed out during startup. This could happen because..."),
        TimeoutError("Proxies not available after 60s."),
        ConnectionError("Unable to connect to GCS at 127.0.0.1:6379"),
    ],
)
def test_a_slow_start_of_ray_is_one_sentence(error):
    with pytest.raises(StartupError, match=r"^Ray did not start in time"), explaining_timeouts():
        raise error


def test_another_fault_at_the_start_keeps_its_own_words():
    with pytest.raises(OSError, match="No space"), explaining_timeouts():
        raise OSError("No space left")
