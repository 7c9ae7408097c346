"""Reads Serve's reports of failed deployments."""

import re


def find_cause(failure: str) -> str:
    """The one line that matters in Serve's report, which nests tracebacks."""
    if ours := re.findall(r"^(?:[\w.]+\.)?StartupError: (.+)$", failure, re.MULTILINE):
        return str(ours[-1]).strip()
    others = re.findall(r"^[\w.]+(?:Error|Exception): .+$", failure, re.MULTILINE)
    line = others[-1] if others else failure.strip().partition("\n")[0]
    return f"{line} (--verbose shows the log)"
