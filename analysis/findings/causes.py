# SPDX-License-Identifier: MIT
"""Each cause that a finding can have: what happened, what to try, and perhaps words for a culprit."""

from timecapsule.analysis.journeys.sites import UNTRACED

UNEXPLAINED, KERNEL_BUSY = "unexplained", "kernel-busy"
DUPLICATE_REASONS = ("TCP_OLD_DATA", "TCP_OLD_SEQUENCE", "TCP_INVALID_SEQUENCE")
"""Why TCP drops bytes that it has already. Older kernels use the last for the second."""
_RAN = " while {culprit} ran"
VM_THROTTLED = (
    "a cgroup's CPU quota stopped the VM on {node}",
    "Raise or remove cpu.max (libvirt: cputune quota), or shorten its period.",
    " ({culprit})",
)
QDISC = "the qdisc"
SHAPED = (
    "a qdisc on {node} held packets back, with few ahead of them",
    "Look for a shaper or a delay (tc -s qdisc, libvirt's bandwidth), or a device that stops its queue.",
)
CAUSES: dict[str, tuple[str, ...]] = {
    "vcpu-wait": (
        "a vCPU waited for a CPU on {node}",
        "Pin the vCPU and the task or domain that ran to different CPUs, or raise the VM's weight.",
        _RAN,
    ),
    "backend-wait": (
        "the backend's worker waited for a CPU on {node}",
        "Give the worker a CPU of its own (libvirt: emulatorpin), or move the task that ran.",
        _RAN,
    ),
    "softirq-wait": (
        "ksoftirqd or a NAPI thread waited for a CPU on {node}",
        "Steer the interrupt or the task that ran to another CPU, or raise the thread's priority with chrt.",
        _RAN,
    ),
    "cpu-throttled": (
        "a cgroup's CPU quota stopped the application on {node}",
        "Raise or remove its cpu.max (a container's CPU limit), or move out whatever uses the quota up.",
        " ({culprit})",
    ),
    "idle-exit": (
        "a CPU of {node} was slow to leave an idle state",
        "Disable the deep states (cpupower idle-set, /dev/cpu_dma_latency), or lengthen halt polling.",
    ),
    "ovs-upcall": (
        "packets missed Open vSwitch's flow cache on {node} and went up to ovs-vswitchd",
        "See what evicts the flows: ovs-appctl upcall/show, max-idle, flow-limit, or a controller's updates.",
    ),
    "queueing": (
        "packets queued behind others on {node}",
        "Keep bulk traffic out of this queue: fq_codel or a lower limit on a qdisc, more queues on a ring.",
    ),
    "slow-reader": (
        "the application on {node} was late to read its socket",
        "Look at what the reading thread does between reads, and at what shares its CPU.",
    ),
    "tcp-loss": (
        "TCP waited for lost segments to be sent again",
        "Find the loss: the drop counters of the NICs and switches on the path, and ss -ti on the sender.",
    ),
    "tcp-held-back": (
        "TCP on {node} held sends back ({culprit})",
        "Usual for a bulk flow. For small messages try TCP_NODELAY or TCP_NOTSENT_LOWAT, and see ss -ti.",
    ),
    "drops": (
        "{node} dropped packets",
        "For a full queue, find why its reader stalled, or lengthen it. Otherwise start from the reason.",
    ),
    "wire": (
        "packets were delayed on the wire to {node}",
        "Check the switches and links, and both NICs' interrupt coalescing (ethtool -c).",
    ),
    "slow-server": (
        "the server on {node} was slow to reply",
        "Profile the server, and see what stops it or shares its CPU.",
    ),
    "accept-queue": (
        "connections waited for the listener on {node} to accept them",
        "Accept sooner, as with more workers, or raise listen()'s backlog and net.core.somaxconn.",
    ),
    "size-loss": (
        "packets above some size vanished after {node}, and smaller ones passed",
        'Compare the MTU of each hop from there on (ping -M do -s), and let ICMP\'s "too big" through.',
    ),
    "steal": (
        "the hypervisor of {node} kept a vCPU off the CPU",
        "Trace the host to see what ran there, or ask its operator for dedicated CPUs.",
    ),
    KERNEL_BUSY: (
        "a CPU of {node} was busy in the kernel",
        "Give that code less to do, or keep it and the packet's interrupt and threads on different CPUs.",
        ", in {culprit}",
    ),
    "host-memory": (
        "a VM waited for {node} to bring its memory in",
        "Keep guest memory resident (mlock, huge pages), and check the host for swap and reclaim.",
        ", in {culprit}",
    ),
    "vm-paused": (
        "the VMM on {node} held a vCPU outside its guest",
        "Look in the VMM's log for a pause, a snapshot or a migration, or for a slow emulated device. "
        "Xen also parks a domain at its cap.",
    ),
    "blocked": (
        "a thread on {node} that had to act was asleep on something else",
        "Take that lock or file off the packet's path, or find what holds it so long.",
        ", in {culprit}",
    ),
    "neighbour-wait": (
        "{node} waited for ARP or neighbour discovery",
        "See who answers for it and how fast (proxy_delay), and why its entry went (ip monitor neigh).",
        " to find {culprit}",
    ),
    "interrupt-deferred": (
        "packets lay in a NIC's ring on {node} with its interrupt held back",
        "Lower that setting (ethtool -C, or gro_flush_timeout and napi_defer_hard_irqs in sysfs).",
        " by {culprit}",
    ),
    UNTRACED: (
        "the time is in a stretch that holds {node}, of which there is no record",
        "Trace every node on the path, a dom0 with xentrace too: until then, nothing here can be blamed.",
    ),
    UNEXPLAINED: (
        "a delay that the captures do not explain",
        "Record again with --points fine, or --probe functions inside this segment, to narrow it down.",
    ),
}
LINK = (
    "packets were delayed on the wire to {node}, before its NIC had them",
    "Check the switches and links, and whether flow control pauses the sender (ethtool -S).",
)
IN_RING = (
    "packets lay in a NIC's ring on {node} until its interrupt came",
    "Check its adaptive coalescing (ethtool -c), and the idle states of the CPU that takes the interrupt.",
)
