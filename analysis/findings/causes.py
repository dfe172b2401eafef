# SPDX-License-Identifier: MIT
"""Each cause that a finding can have: what happened, and what to try."""

from timecapsule.analysis.journeys.sites import UNTRACED

UNEXPLAINED = "unexplained"
DUPLICATE_REASONS = ("TCP_OLD_DATA", "TCP_OLD_SEQUENCE", "TCP_INVALID_SEQUENCE")
"""Why TCP drops bytes that it has already. Older kernels use the last for the second."""
CAUSES = {
    "vcpu-wait": (
        "a vCPU waited for a CPU on {node}",
        "Pin the vCPU and the task or domain that ran to different CPUs, or raise the VM's weight.",
    ),
    "backend-wait": (
        "the backend's worker waited for a CPU on {node}",
        "Give the worker a CPU of its own (libvirt: emulatorpin), or move the task that ran.",
    ),
    "softirq-wait": (
        "ksoftirqd or a NAPI thread waited for a CPU on {node}",
        "Steer the interrupt or the task that ran to another CPU, or raise the thread's priority with chrt.",
    ),
    "cpu-throttled": (
        "a cgroup's CPU quota stopped the VM on {node}",
        "Raise or remove cpu.max (libvirt: cputune quota), or shorten its period.",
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
    UNTRACED: (
        "the time is in a stretch that holds {node}, of which there is no record",
        "Trace every node on the path: until then, nothing in this stretch can be blamed.",
    ),
    UNEXPLAINED: (
        "a delay that the captures do not explain",
        "Record again with --points fine, or --probe functions inside this segment, to narrow it down.",
    ),
}
