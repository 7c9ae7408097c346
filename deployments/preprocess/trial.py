"""Compiles a grammar in a process of its own, which is this file run as a program.

llguidance recurses along a chain of rules until the stack overflows, and its GBNF converter is quadratic
Python. Neither can be interrupted in a thread. A process can crash or run out of time, and harm nobody.
"""

import json
import re
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

_MAX_CPU_S = 5
_MAX_MEMORY_BYTES = 2 * 2**30
_STACK_BYTES = 2**20  # well below a usual thread's, so that what passes here is safe in an engine
# An error's position and excerpt refer to our Lark, which the user has not seen.
_SOURCE_EXCERPT = re.compile(r"^at \d+\(\d+\): |^ .*$", re.MULTILINE)


def try_grammar(text: str) -> str:
    """Lark or GBNF to Lark that is known to compile. Raises `ValueError` with the reason."""
    trial = subprocess.run([sys.executable, __file__], input=json.dumps(text), capture_output=True, text=True)
    if trial.returncode < 0:
        raise ValueError("it is too deeply nested or too costly to compile")
    if trial.returncode:
        raise RuntimeError(f"the grammar trial failed: {trial.stderr}")
    lark, problem = json.loads(trial.stdout)
    if problem:
        raise ValueError(problem if len(problem) <= 300 else f"{problem[:150]} ... {problem[-150:]}")
    return lark


def _compile(text: str) -> tuple[str, str]:
    """The Lark, and what is wrong with it."""
    try:
        lark = any_to_lark(text)
        is_error, messages = LLMatcher.validate_grammar_with_warnings(lark)
    except Exception as error:  # the converter raises plain `Exception`
        return "", f"it is neither Lark with a `start` rule nor GBNF: {error}"
    return lark, " ".join(_SOURCE_EXCERPT.sub("", messages[0]).split()) if is_error else ""


def _main() -> None:
    limits = {
        resource.RLIMIT_CPU: _MAX_CPU_S,
        resource.RLIMIT_DATA: _MAX_MEMORY_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        json.dump(thread.submit(_compile, json.load(sys.stdin)).result(), sys.stdout)


if __name__ == "__main__":
    _main()
