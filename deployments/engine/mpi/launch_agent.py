"""Stands in for ssh: `python launch_agent.py SOCKET HOST COMMAND...`

It hands the command to the replica, which has it run on that host, and exits with the command's status.
It runs by path and imports nothing of ours.
"""

import json
import socket
import sys


def main(path: str, host: str, *command: str) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        connection.sendall(json.dumps([host, " ".join(command)]).encode() + b"\n")
        status = connection.makefile().readline()
    return int(status) if status else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
