# SPDX-License-Identifier: MIT
"""A running lab, as commands and tests use it."""

import json
import os
import shlex
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, TypeVar

from timecapsule.lab import boot
from timecapsule.lab.config import GuestGone, LabConfig, LabError, NodeFailed, find_node
from timecapsule.lab.console import check_consoles, hang, read_console
from timecapsule.lab.modules import build_modules, build_shim
from timecapsule.lab.progress import say
from timecapsule.lab.relay import Wire
from timecapsule.lab.state import State
from timecapsule.lab.supply import Kernel, find_kernels

T = TypeVar("T")


class Lab:
    def __init__(self, config: LabConfig) -> None:
        self.config = config
        self.state = State()
        self.ssh_config = self.state.ssh_config
        self.user_ssh_config = self.state.user_ssh_config  # for Debian 13
        self.nodes = [node.name for node in config.boot_nodes]
        self._supervisor: subprocess.Popen[bytes] | None = None

    @classmethod
    def up(cls, config: LabConfig) -> "Lab":
        """Boot a lab. It ends with this process, unless `keep` is called."""
        try:
            return cls._up_without_bad_snapshots(config)
        except (NodeFailed, GuestGone) as crash:
            # The emulator now and then kills a guest (docs/lab.md), and nothing under test is loaded yet.
            say(f"{crash}\nThat was during the boot, with none of our modules loaded. Booting once more.")
        return cls._up_without_bad_snapshots(config)

    @classmethod
    def _up_without_bad_snapshots(cls, config: LabConfig) -> "Lab":
        for _ in config.host_nodes:
            try:
                return cls._up(config)
            except boot.SnapshotRefused as refusal:
                say(str(refusal))
        return cls._up(config)

    @classmethod
    def _up(cls, config: LabConfig) -> "Lab":
        lab = cls(config)
        lock = lab.state.try_lock()
        if lock is None:
            raise LabError("a lab is already up, and there can be only one; run `timecapsule lab down` first")
        with lock:
            lab.state.clear()
            hosts = boot.prepare(config, lab.state)
            lab.state.builds.write_text(json.dumps({host.node.side: host.kernel.build for host in hosts}))
            started = time.monotonic()
            lab._supervisor = boot.launch(hosts, lab.state, lock)
        try:
            boot.await_hosts(hosts, lab.state)
            lab.each(lab._greet)
            for host in hosts if config.nic == "igb" else ():
                shim = build_shim(host.kernel).read_bytes()
                lab.run(host.node.name, "cat >/tmp/shim.ko && insmod /tmp/shim.ko", input=shim)
            lab.state.config.write_text(json.dumps(asdict(config)))
        except BaseException:
            lab.down()
            raise
        say(f"up in {time.monotonic() - started:.0f} s ({config})")
        return lab

    @classmethod
    def attach(cls) -> "Lab":
        """The lab that is already up."""
        state = State()
        if not state.is_up():
            raise LabError("no lab is up; start one with `timecapsule lab up`")
        if not state.config.exists():
            raise LabError("the lab is still booting; wait for it, or run `timecapsule lab down`")
        return cls(LabConfig(**json.loads(state.config.read_text())))

    def keep(self) -> None:
        self.state.ask(do="keep")

    def down(self) -> None:
        if self._supervisor:
            self._supervisor.terminate()
            self._supervisor.communicate()
        else:
            take_down()

    def check(self) -> None:
        """Fail, with the console, if any node has had an oops or a warning, or has died."""
        check_consoles(self.state)

    def address(self, node: str, ipv6: bool = False) -> str:
        return f"{'fd00::' if ipv6 else '10.0.0.'}{find_node(node).number}"

    def each(self, action: Callable[[str], T], nodes: Iterable[str] | None = None) -> list[T]:
        """Call `action` for each node, side by side."""
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(action, self.nodes if nodes is None else nodes))

    def ssh(self, node: str, *options: str) -> list[str]:
        """The start of a command line that runs something on a node."""
        return ["ssh", "-F", str(self.ssh_config), *options, find_node(node).name]

    def start(self, node: str, command: str) -> subprocess.Popen[str]:
        """Start shell text on a node, and do not wait for it."""
        pipe = subprocess.PIPE
        return subprocess.Popen([*self.ssh(node), command], stdin=pipe, stdout=pipe, stderr=pipe, text=True)

    def run(
        self, node: str, command: str, timeout: float = 60, check: bool = True, input: bytes = b""
    ) -> str:
        """Run shell text on a node, and return what it printed."""
        return self._run(node, command, timeout, check, input).decode(errors="replace")

    def push(self, node: str, source: Path, target: str) -> None:
        path = shlex.quote(target)
        mode = source.stat().st_mode & 0o777
        script = f'mkdir -p "$(dirname {path})" && rm -f {path} && cat >{path} && chmod {mode:o} {path}'
        self._run(node, script, 300, True, source.read_bytes())

    def pull(self, node: str, source: str, target: Path) -> Path:
        target.write_bytes(self._run(node, f"cat {shlex.quote(source)}", 300, True, b""))
        return target

    def wire(self, link: int = 0, pcap: Path | str | None = None, **settings: Any) -> dict[str, int]:
        """Give a link the settings of a `Wire`. Return its counts of frames since the last call."""
        if not 0 <= link < self.config.links:
            raise LabError(f"the lab has no link {link}; boot it with `--links 2` for links 0 and 1")
        wire = Wire(pcap=os.path.abspath(pcap) if pcap else None, **settings)
        return self.state.ask(do="wire", link=link, wire=asdict(wire))

    def guest(
        self, name: str, action: Literal["start", "stop", "pause", "resume", "save", "restore"]
    ) -> None:
        node = find_node(name)
        if node.slot == 0:
            raise LabError(f"{name} is a host; name a guest")
        booted_before = len(read_console(self.state, name))
        if action == "stop":
            subprocess.run(self.ssh(name, "-O", "exit"), capture_output=True, check=False)
        self.run(node.host.name, f"lab-guest {shlex.quote(action)} {name} 2>&1", timeout=boot.BOOT_SECONDS)
        if action == "start":
            boot.await_console(self.state, name, "is up", after=booted_before)
            self._greet(name)

    def has(self, node: str) -> bool:
        """Whether the node has been started, and not stopped since."""
        return subprocess.run(self.ssh(node, "-O", "check"), capture_output=True).returncode == 0

    def start_guest(self, name: str) -> None:
        self.guest(name, "start")

    def stop_guest(self, name: str) -> None:
        self.guest(name, "stop")

    def kernels(self) -> dict[str, Kernel]:
        """The kernels that run, by side. Fails if one has been rebuilt since."""
        kernels = find_kernels(self.config)
        booted = json.loads(self.state.builds.read_text())
        for host in self.config.host_nodes:
            if kernels[host.side].build != booted[host.side]:
                name = self.config.kernel_of(host)
                raise LabError(f"{name}: rebuilt since the lab booted it; run `timecapsule lab down`")
        return kernels

    def release(self, node: str) -> str:
        """The node's `uname -r`."""
        return self.kernels()[find_node(node).side].release

    def modules(self) -> Path:
        """A folder with RELEASE/*.ko for this lab's kernels."""
        return build_modules(self.kernels().values())

    def load_modules(self, nodes: Iterable[str] | None = None, parameters: str = "") -> None:
        """Load those that a node lacks, the core with these parameters. Their files stay in its /tmp."""
        folder = self.modules()

        def load(name: str) -> None:
            node = find_node(name)
            release = self.release(name)
            role = "guest" if node.slot else self.config.hypervisor
            for module, given in (("timecapsule", parameters), (f"timecapsule_{role}", "")):
                path = f"/tmp/{module}.ko"
                script = f"cat >{path}; [ -d /sys/module/{module} ] || insmod {path} {given}"
                self.run(name, script, input=(folder / release / f"{module}.ko").read_bytes())

        self.each(load, nodes)

    def unload_modules(self, nodes: Iterable[str] | None = None) -> None:
        script = (
            "for module in $(ls /sys/module | grep ^timecapsule | sort -r); do rmmod $module || exit; done"
        )
        self.each(lambda node: self.run(node, script), nodes)

    def _greet(self, node: str) -> None:
        """Open the shared SSH connection, then set the date, which stood still in the snapshot."""
        self.run(node, "true", timeout=120)
        self.run(node, f"busybox date -s @{round(time.time())}")

    def _run(self, node: str, command: str, timeout: float, check: bool, data: bytes) -> bytes:
        try:
            done = subprocess.run(
                [*self.ssh(node), command], input=data, capture_output=True, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            raise hang(self.state, node, f"`{command}` did not end in {timeout:g} s") from None
        self.check()
        if check and done.returncode:
            output = (done.stderr or done.stdout).decode(errors="replace").strip()[-2000:]
            raise LabError(f"{node}: `{command}` ended with status {done.returncode}: {output}")
        return done.stdout


def take_down() -> bool:
    """Stop whichever lab is up, and wait until all its processes are gone. False if there was none."""
    state = State()
    was_up = state.is_up()
    deadline = time.monotonic() + 30
    while state.is_up():
        if time.monotonic() > deadline:
            raise LabError(
                "the lab is still being built or does not stop; interrupt the command that began it"
            )
        with suppress(LabError):
            state.ask(do="stop")
        time.sleep(0.05)
    return was_up


@contextmanager
def using_lab(config: LabConfig) -> Iterator[Lab]:
    """Borrow the lab that is up if it fits, or else boot one for the length of the block.

    With TIMECAPSULE_LAB_SHARED=1 a lab that does not fit is replaced, and the new one is left up.
    """
    shared = os.environ.get("TIMECAPSULE_LAB_SHARED") == "1"
    lab = None
    if State().is_up():
        try:
            lab = _borrow(config)
        except LabError:
            if not shared:
                raise
            take_down()
    owned = lab is None and not shared
    lab = lab or Lab.up(config)
    try:
        if shared:
            lab.keep()
        yield lab
        lab.check()
    finally:
        if owned:
            lab.down()


def _borrow(config: LabConfig) -> Lab:
    lab = Lab.attach()
    if lab.config != config:
        raise LabError(f"a lab with {lab.config} is up, and this needs {config}; run `timecapsule lab down`")
    lab.kernels()
    lab.each(lambda node: lab.run(node, "true", timeout=20))
    return lab
