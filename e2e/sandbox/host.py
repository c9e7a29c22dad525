"""What every part of the sandbox needs from the machine: commands, locks, ports and waiting."""

import fcntl
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TypeVar

T = TypeVar("T")

REPO = Path(__file__).resolve().parents[2]


class SandboxError(Exception):
    """A failure whose message is enough for the user."""


class MissingPrerequisiteError(SandboxError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The sandbox cluster needs {what}; `make local` runs the router and simulated "
            "engines without a cluster."
        )


def run(
    *command: str | Path,
    stdin: str | None = None,
    env: Mapping[str, str] | None = None,
    check: bool = True,
    timeout_s: float = 900,
) -> subprocess.CompletedProcess[str]:
    """Run a command from the repository's root. A failure raises with the end of its output."""
    argv = [str(word) for word in command]
    try:
        result = subprocess.run(
            argv,
            input=stdin or "",
            env=env,
            cwd=REPO,
            capture_output=True,
            text=True,
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        raise SandboxError(f"`{shlex.join(argv)}` did not end in {timeout_s:g} s") from None
    if check and result.returncode:
        output = (result.stdout[-2000:] + result.stderr[-4000:]).strip()
        raise SandboxError(f"`{shlex.join(argv)}` exited with {result.returncode}:\n{output}")
    return result


def wait_for(
    probe: Callable[[], T | None], what: str, timeout_s: float = 120, interval_s: float = 0.25
) -> T:
    """Return the probe's first true result."""
    deadline = time.monotonic() + timeout_s
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise SandboxError(f"Waited {timeout_s:g} s for {what}")
        time.sleep(interval_s)
    return result


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Exclude other processes. The kernel frees the lock when its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def free_port() -> int:
    """A port that stays free: a closed connection keeps the kernel from handing it out again."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)):
            listener.accept()[0].close()
        return port


def free_ports(count: int) -> list[int]:
    return [free_port() for _ in range(count)]


def log_tail(path: Path, lines: int = 15) -> str:
    return "\n".join(path.read_text(errors="replace").splitlines()[-lines:])


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def exit_with(main: Callable[[], None]) -> NoReturn:
    """Run a program, and turn the failures that we expect into a message and an exit code."""
    try:
        main()
    except (SandboxError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, MissingPrerequisiteError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)
