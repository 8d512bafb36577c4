"""`capture view`, started as a user starts it."""

import contextlib
import signal
import subprocess
import sys


@contextlib.contextmanager
def viewing(run, *flags, begin=None):
    """The address that the command printed. It must end cleanly on Ctrl-C, with nothing on stderr.

    `begin` makes the run, once the command has said that it waits for one.
    """
    command = [sys.executable, "-m", "capture", "view", str(run), *flags]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts a background job with SIGINT ignored, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as server:
        try:
            line = server.stdout.readline()
            if begin is not None:
                assert "Waiting for it" in line
                begin()
                line = server.stdout.readline()
            assert line.startswith("Open http://127.0.0.1:"), line + server.stderr.read()
            yield line.split()[1]
            server.send_signal(signal.SIGINT)
            _, errors = server.communicate(timeout=60)
            assert (server.returncode, errors) == (0, ""), (server.returncode, errors)
        finally:
            server.kill()
