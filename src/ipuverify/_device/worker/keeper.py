"""Starts one worker on the SDK's host, relays its messages, and ends it.

execnet sends this file's text there, so it imports only the standard library. It never loads the
SDK, and so still answers when the worker has crashed or hangs. Its last message is
`("exit", status, what the worker printed)`.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import shlex
import signal
import subprocess
import tempfile
import threading
from typing import IO, Any

_MARSHAL = 4  # The newest format that Python 3.8 reads.
_LOG_TAIL = 6000
_GRACE = 2.0
_BOOT = """
import sys
sys.path[:] = sys.argv[3:] + [entry for entry in sys.path if entry]
if sys.version_info < (3, 8):
    sys.exit("Python 3.8 or later is needed, and this is " + sys.version.split()[0])
from ipuverify._device.worker.server import serve
serve(int(sys.argv[1]), int(sys.argv[2]))
"""


def _place(source: str | dict[str, bytes], path: str) -> str:
    """Makes `path` a link to a local folder, or a copy of a distant one."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if isinstance(source, str):
        os.symlink(source, path)
        return source
    for name, content in source.items():
        os.makedirs(os.path.dirname(os.path.join(path, name)), exist_ok=True)
        with open(os.path.join(path, name), "wb") as file:
            file.write(content)
    return path


def _command(setup: dict[str, Any], folder: str, pipes: tuple[int, int]) -> list[str]:
    # The worker sees the ipuverify package, and nothing else of the controller's environment.
    _place(setup["package"], os.path.join(folder, "package", "ipuverify"))
    path = [os.path.join(folder, "package")]
    for index, source in enumerate(setup["sources"]):
        path.append(_place(source, os.path.join(folder, f"source{index}")))
    # The SDK's script does nothing if this says that some SDK is enabled already.
    lines = ["unset POPLAR_SDK_ENABLED"] if setup["enable"] else []
    for script in (shlex.quote(os.path.expanduser(script)) for script in setup["enable"]):
        lines.append(f"[ -f {script} ] || {{ echo no such script: {script}; exit 127; }}")
        lines.append(f". {script}")
    python = [os.path.expanduser(setup["python"]), "-u", "-c", _BOOT, *map(str, pipes), *path]
    return ["bash", "-c", "\n".join([*lines, f"exec -- {shlex.join(python)}"])]


def _send_all(channel: Any, answers: IO[bytes]) -> None:
    with contextlib.suppress(EOFError, ValueError, OSError):
        while True:
            channel.send(marshal.load(answers))


def _watch(channel: Any, worker: subprocess.Popen[bytes], answers: int, log: IO[bytes]) -> None:
    sender = _in_background(_send_all, channel, os.fdopen(answers, "rb"))
    status = worker.wait()
    _signal(os.killpg, worker, signal.SIGKILL)  # Compilers that it started, for one.
    sender.join(_GRACE)
    log.seek(max(0, os.fstat(log.fileno()).st_size - _LOG_TAIL))
    with contextlib.suppress(OSError):
        channel.send(("exit", status, log.read().decode(errors="replace")))


def _write(requests: IO[bytes], request: Any) -> None:
    with contextlib.suppress(OSError):
        requests.write(marshal.dumps(request, _MARSHAL))
        requests.flush()


def _in_background(function: Any, *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _signal(send: Any, worker: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        send(worker.pid, number)


def keep(channel: Any) -> None:
    # Out of reach of what ends the controller's process group, so as to outlive it and tidy up.
    with contextlib.suppress(OSError):
        os.setsid()
    setup = channel.receive()
    with tempfile.TemporaryDirectory(
        prefix="ipuverify-"
    ) as folder, contextlib.ExitStack() as stack:
        log = stack.enter_context(open(os.path.join(folder, "log"), "a+b", buffering=0))
        (their_requests, our_requests), (answers, their_answers) = os.pipe(), os.pipe()
        pipes = their_requests, their_answers
        worker = subprocess.Popen(
            _command(setup, folder, pipes),
            env={**os.environ, **setup["environment"]},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=pipes,
            start_new_session=True,
        )
        for pipe in pipes:
            os.close(pipe)
        requests = os.fdopen(our_requests, "wb")
        watcher = _in_background(_watch, channel, worker, answers, log)
        try:
            for request in channel:  # Ends too when the controller is gone.
                if request[0] == "compile" and worker.returncode is None:
                    log.truncate(0)
                if request[0] == "hung":
                    _signal(os.kill, worker, signal.SIGTERM)  # It prints its stack and dies.
                else:
                    _in_background(_write, requests, request)
                if request[0] in ("hung", "stop"):
                    watcher.join(_GRACE)
                    break
        finally:
            if watcher.is_alive():
                _signal(os.killpg, worker, signal.SIGKILL)
                watcher.join()


if __name__ == "__channelexec__":
    keep(globals()["channel"])
