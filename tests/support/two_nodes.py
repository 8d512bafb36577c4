"""Two hosts on one machine: a network, a process table and a private disk each, and one cable between them.

Neither has a route to anywhere else.
"""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]


@dataclass(frozen=True)
class Host:
    ip: str
    pid: int  # of the `unshare` that holds its namespaces

    def command(self, *words: object) -> list[str]:
        spaces = f"/proc/{self.pid}/ns"
        enter = [f"--net={spaces}/net", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        return ["nsenter", *enter, *map(str, words)]


def obstacle() -> str | None:
    """Why this machine can't make such hosts, if it can't."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"needs {', '.join(missing)} (util-linux and iproute2)"
    trial = subprocess.run([*_UNSHARE, "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    return f"can't make network namespaces: {trial.stderr.strip()}" if trial.returncode else None


@contextmanager
def hosts(private: Path) -> Iterator[tuple[Host, Host]]:
    """Each host sees its own empty folder at `private`. All that runs on them ends with the block."""
    script = 'mount -t tmpfs private "$0" && ip link set lo up && echo up && exec cat'
    with ExitStack() as stack:
        pair = []
        for ip in ("10.99.0.1", "10.99.0.2"):
            holder = subprocess.Popen(
                [*_UNSHARE, "sh", "-c", script, str(private)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            stack.enter_context(holder)
            stack.callback(holder.kill)
            assert holder.stdout.readline() == b"up\n"
            pair.append(Host(ip, holder.pid))
        first, second = pair
        cable = f"ip link add cable netns {first.pid} type veth peer name cable netns {second.pid}"
        subprocess.run(cable.split(), check=True)
        for host in pair:
            plug = f"ip addr add {host.ip}/30 dev cable && ip link set cable up"
            subprocess.run(host.command("sh", "-c", plug), check=True)
        yield first, second
