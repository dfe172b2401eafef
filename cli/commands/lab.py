# SPDX-License-Identifier: MIT
"""`timecapsule lab`: the emulated cluster."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from timecapsule.lab.kernels import KERNELS

app = typer.Typer(help="An emulated cluster with real KVM or Xen, to try things in.", no_args_is_help=True)

Hypervisor = Annotated[str | None, typer.Option(metavar="kvm|xen", show_default="kvm")]
KERNEL_HELP = f"{', '.join(KERNELS)}, or the folder of a kernel that you have built."
Kernel = Annotated[str | None, typer.Option(metavar="NAME|DIR", help=KERNEL_HELP, show_default="6.1")]
KernelB = Annotated[str | None, typer.Option(metavar="NAME|DIR", help="Another kernel for side b.")]
Scheduler = Annotated[
    str | None, typer.Option(metavar="credit|credit2", help="Xen's.", show_default="credit")
]
Suite = Annotated[
    str | None,
    typer.Option(
        metavar="bookworm|trixie", help="trixie is set up like a user's cluster.", show_default="bookworm"
    ),
]


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@app.command()
def up(
    hypervisor: Hypervisor = None,
    kernel: Kernel = None,
    kernel_b: KernelB = None,
    scheduler: Scheduler = None,
    suite: Suite = None,
    native_tsc: Annotated[
        bool, typer.Option("--native-tsc", help="Xen does not emulate guests' TSC.")
    ] = False,
    hosts: Annotated[int, typer.Option(help="1 leaves out side b.")] = 2,
    host_cpus: Annotated[int, typer.Option(help="CPUs of each host.")] = 1,
    vcpus: Annotated[int, typer.Option(help="vCPUs of each guest.")] = 1,
    queues: Annotated[int, typer.Option(help="Queues of each guest's NIC.")] = 1,
    vhost: Annotated[bool, typer.Option(help="Without vhost-net, QEMU is the backend.")] = True,
    nic: Annotated[str, typer.Option(metavar="virtio|e1000e|igb", help="The hosts' NIC.")] = "virtio",
    links: Annotated[int, typer.Option(help="2 adds eth1 to the hosts, for a bond.")] = 1,
    libvirt: Annotated[bool, typer.Option("--libvirt", help="Define the guests under libvirtd.")] = False,
    kernel_args: Annotated[str, typer.Option(help="More for every kernel's command line.")] = "",
    replace: Annotated[bool, typer.Option("--replace", help="First stop a lab that is up.")] = False,
) -> None:
    """Boot the lab, and leave it running."""
    from timecapsule.lab import Lab, LabConfig, take_down

    machines = _given(hypervisor=hypervisor, kernel=kernel, kernel_b=kernel_b, scheduler=scheduler, nic=nic)
    config = LabConfig(
        **machines,
        **_given(suite=suite),
        native_tsc=native_tsc,
        hosts=hosts,
        host_cpus=host_cpus,
        vcpus=vcpus,
        queues=queues,
        vhost=vhost,
        links=links,
        libvirt=libvirt,
        kernel_args=kernel_args,
    )
    if replace:
        take_down()
    Lab.up(config).keep()
    status()


@app.command()
def status() -> None:
    """Show the lab's nodes. Fails, with the console, if a kernel has complained or a node is gone."""
    from timecapsule.lab import Lab

    lab = Lab.attach()
    lab.check()
    print(lab.config)
    for node in lab.nodes:
        print(f"{node:8} {lab.address(node):10} ssh -F {lab.ssh_config} {node}")
    if lab.config.suite == "trixie":
        print(f"as a new user: timecapsule init -F {lab.user_ssh_config} host-a host-b")


@app.command()
def ssh(
    node: Annotated[str, typer.Argument(help="host-a, guest-a, host-b or guest-b.")],
    command: Annotated[list[str] | None, typer.Argument(help="After --; as ssh takes it.")] = None,
) -> None:
    """Run a command on a node, or open a shell there."""
    from timecapsule.lab import Lab

    lab = Lab.attach()
    os.execvp("ssh", [*lab.ssh(node), "--", *command] if command else [*lab.ssh(node, "-t"), "exec bash -l"])


@app.command()
def down() -> None:
    """Stop the lab."""
    from timecapsule.lab import take_down
    from timecapsule.lab.progress import say

    say("down" if take_down() else "none was up")


@app.command()
def run(
    scenario: Annotated[str, typer.Argument(help="A name from `lab scenarios`, or a file.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="RUN", help="A folder for the run.")],
    hypervisor: Hypervisor = None,
    kernel: Kernel = None,
    kernel_b: KernelB = None,
    scheduler: Scheduler = None,
    suite: Suite = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a run that is there.")] = False,
) -> None:
    """Trace a scenario in the lab, and report. Uses the lab that is up, or boots one for the run."""
    from timecapsule.analysis.formats.study import is_study
    from timecapsule.cli.experiment.design import Design
    from timecapsule.cli.run.runfolder import check_free
    from timecapsule.cli.run.scenarios import find_scenario, run_scenario
    from timecapsule.lab import using_lab

    machines = _given(hypervisor=hypervisor, kernel=kernel, kernel_b=kernel_b, scheduler=scheduler)
    found = find_scenario(scenario, **machines, **_given(suite=suite))
    check_free(output, force or (isinstance(found.experiment, Design) and is_study(output)))
    with using_lab(found.config) as lab:
        run_scenario(lab, found, output, force=force)


@app.command()
def scenarios() -> None:
    """List what `lab run` can run."""
    from timecapsule.cli.run.scenarios import summaries

    for name, summary in summaries().items():
        print(f"{name:19} {summary}")


@app.command()
def wire(
    delay_ms: Annotated[float, typer.Option(help="Added each way.")] = 0,
    loss: Annotated[float, typer.Option(help="The chance, from 0 to 1, that a frame is dropped.")] = 0,
    mtu: Annotated[int, typer.Option(help="Longer frames vanish.")] = 65535,
    spike_ms: Annotated[float, typer.Option(help="More delay, now and then.")] = 0,
    spike_every_ms: float = 1000,
    spike_length_ms: float = 100,
    pcap: Annotated[Path | None, typer.Option(help="Write the frames to this file.")] = None,
    link: Annotated[int, typer.Option(help="1 for the second link.")] = 0,
) -> None:
    """Change the link between the hosts. With no options, make it perfect again."""
    from timecapsule.lab import Lab

    spikes = {"spike_ms": spike_ms, "spike_every_ms": spike_every_ms, "spike_length_ms": spike_length_ms}
    counts = Lab.attach().wire(link, pcap, delay_ms=delay_ms, loss=loss, mtu=mtu, **spikes)
    print("frames since the last change:", ", ".join(f"{n} {what}" for what, n in counts.items()))


@app.command()
def headers(kernel: Annotated[str, typer.Argument(metavar="NAME|DIR", help=KERNEL_HELP)]) -> None:
    """Print the folder of a lab kernel's headers, for `make modules KDIR=...`."""
    from timecapsule.lab import LabConfig
    from timecapsule.lab.progress import say
    from timecapsule.lab.supply import find_kernel

    found = find_kernel(LabConfig(kernel=kernel).kernel)
    if found.chroot:
        say(f"these need the compiler and C library of their own Debian release, as in {found.chroot}")
    print(found.headers)
