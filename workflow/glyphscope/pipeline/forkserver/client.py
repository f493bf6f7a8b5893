"""A proxy for `launch.py`: it submits the job to the fork server, and exits with the job's status.

Its first argument is the step's name. Every job starts it, so it has almost no imports.
"""

import _socket  # importing `socket` would take a third of this process's time
import marshal
import os
import sys

ADDRESS_VARIABLE = "GLYPHSCOPE_WORKER"
STEP_NAME_BYTES = 32
_SIGKILL = 9


def _submit_job(server: _socket.socket, step_name: str) -> bool:
    try:
        server.connect(os.environ[ADDRESS_VARIABLE])
        streams = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in (0, 1, 2))
        server.sendmsg(
            [step_name.encode().ljust(STEP_NAME_BYTES)],
            [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)],
        )
        server.sendall(marshal.dumps((sys.argv, os.getcwd(), dict(os.environ))))
        return bool(server.recv(1))
    except (KeyError, OSError):
        return False


def main() -> int:
    server = _socket.socket(_socket.AF_UNIX)
    try:
        if not _submit_job(server, sys.argv.pop(1)):
            launcher = os.path.join(os.path.dirname(os.path.dirname(__file__)), "launch.py")
            os.execv(sys.executable, [sys.executable, "-P", launcher, *sys.argv[1:]])
    except KeyboardInterrupt:
        return 130
    try:
        status = server.recv(1)
    except KeyboardInterrupt:
        status = server.recv(1)  # the job was interrupted too, and is cleaning up
    if not status:
        os.kill(os.getpid(), _SIGKILL)  # the job was killed
    return status[0]


if __name__ == "__main__":
    sys.exit(main())
