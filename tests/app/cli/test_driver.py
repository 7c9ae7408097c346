from ray.exceptions import RayTaskError

from stopline.app.cli.driver import find_cause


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
    assert find_cause(report(f"stopline.deployments.errors.StartupError: {line}")) == line


def test_any_other_failure_gives_its_innermost_error():
    assert find_cause(report("OSError: No space left")) == "OSError: No space left (--verbose shows the log)"
    assert find_cause("The actor died.\nDetails") == "The actor died. (--verbose shows the log)"
