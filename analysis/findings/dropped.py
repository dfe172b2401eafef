# SPDX-License-Identifier: MIT
"""Why a kernel dropped a packet, where its own reason says too little."""

import re
from collections import Counter
from typing import NamedTuple

from timecapsule.analysis.summary.losses import Ending

OVERFLOWS = ("TCP_LISTEN_OVERFLOW", "TCP_REQ_Q_FULL")
NETFILTER = "NETFILTER_DROP"
_NO_REASON = ("NOT_SPECIFIED", "unknown")


class _Clue(NamedTuple):
    """The function and the counter are patterns. The reason is named as the kernels that give it name it."""

    function: str
    counter: str | None
    reason: str


_CLUES = [
    _Clue("nf_hook_slow|nf_reinject|nft_do_chain", None, NETFILTER),
    _Clue("tun_net_xmit|tap_handle_frame|xenvif_.*", "device .* tx_dropped", "FULL_RING"),
    _Clue("enqueue_to_backlog", "softnet (dropped|flow_limit)", "CPU_BACKLOG"),
    _Clue("__dev_(queue_xmit|xmit_skb)|kfree_skb_list|.*_(en|de)queue.*", "qdisc .* drops", "QDISC_DROP"),
    _Clue("_*udp(v6)?_queue_rcv.*", "Udp6?RcvbufErrors", "SOCKET_RCVBUFF"),
    _Clue("_*udp(v6|[46]_lib)?_.*rcv.*", "Udp6?InCsumErrors", "UDP_CSUM"),
    _Clue("_*udp(v6|[46]_lib)?_rcv", "Udp6?NoPorts", "NO_SOCKET"),
    _Clue("tcp_v[46]_rcv", "TcpExtTCPBacklogDrop", "SOCKET_BACKLOG"),
    _Clue("tcp_v[46]_(do_)?rcv", "TcpInCsumErrors", "TCP_CSUM"),
    _Clue("tcp_(drop|data_queue).*", "TcpExtTCPZeroWindowDrop", "TCP_ZEROWINDOW"),
    _Clue("tcp_(drop|data_queue).*", "TcpExtTCP(RcvQ|OFO)Drop", "PROTO_MEM"),
    _Clue(
        "tcp_(drop|data_queue|validate_incoming).*", "TcpExt(DelayedACKLost|TCPDSACKOldSent)", "TCP_OLD_DATA"
    ),
    _Clue("tcp_v[46]_rcv", "TcpOutRsts", "NO_SOCKET"),
    _Clue("ip_rcv_finish.*", "TcpExtIPReversePathFilter", "IP_RPFILTER"),
    _Clue("ip_error|ip6_pkt_drop", "IpExtInNoRoutes|Ip6InNoRoutes", "IP_INNOROUTES"),
    _Clue("ip6?_(forward|fragment).*", "Ip6?FragFails|Ip6InTooBigErrors", "PKT_TOO_BIG"),
    _Clue("arp_error_report|ndisc_error_report|neigh_invalidate", None, "NEIGH_FAILED"),
    _Clue("__neigh_event_send", None, "NEIGH_QUEUEFULL"),
]
_CHAINS = {
    "ip_(list_|sublist_)?rcv|ipv6_(list_)?rcv|ip6_sublist_rcv": "PREROUTING",
    "ip_local_deliver|ip6_input": "INPUT",
    "ip6?_forward": "FORWARD",
    "__ip6?_local_out|ip6_xmit|raw(v6)?_send.*": "OUTPUT",
    "ip6?_(mc_)?output": "POSTROUTING",
    "br_nf_.*": "br_netfilter",
    "br_.*|__br_forward": "bridge",
    "__netif_receive_skb_core": "ingress",
    "__dev_queue_xmit": "egress",
}
_CONNTRACK = {"conntrack drop": "its table was full", "conntrack insert_failed": "two new entries clashed"}


class Why(NamedTuple):
    reason: str
    evidence: list[str]
    stack: list[str]


def _bare(function: str) -> str:
    """Without the module's name and the compiler's suffix."""
    return re.split(r"[ .]", function)[0]


def _rises(network: dict[str, int], pattern: str | None) -> dict[str, int]:
    return {name: rise for name, rise in network.items() if pattern and re.fullmatch(pattern, name)}


def _said(rises: dict[str, int]) -> str:
    return ", ".join(f"{name} rose by {rise:,}" for name, rise in rises.items())


def explain(ending: Ending, count: int, callers: Counter[tuple[str, ...]], network: dict[str, int]) -> Why:
    """`network` has the node's counters, which count the packets that we did not trace too."""
    reason, evidence = ending.reason, [f"The kernel's reason: {ending.why}."] if ending.reason else []
    for clue in _CLUES:
        rises = _rises(network, clue.counter)
        if reason in _NO_REASON and re.fullmatch(clue.function, _bare(ending.function)):
            if not clue.counter or 2 * sum(rises.values()) >= count:
                reason, signs = clue.reason, f"they were dropped in {ending.function}, and {_said(rises)}"
                evidence = [
                    f"The kernel gave no reason. It is {reason}, since {signs.removesuffix(', and ')}."
                ]
                break
        elif reason == clue.reason and rises:
            evidence.append(f"On the node, {_said(rises)}.")
            break
    if reason == NETFILTER:
        evidence += _netfilter(count, callers, network)
    return Why(reason, evidence, [ending.function, *callers.most_common(1)[0][0]] if callers else [])


def _netfilter(count: int, callers: Counter[tuple[str, ...]], network: dict[str, int]) -> list[str]:
    chains: Counter[str] = Counter()
    for stack, times in callers.items():
        known = (
            chain for function in stack for at, chain in _CHAINS.items() if re.fullmatch(at, _bare(function))
        )
        chains[next(known, "")] += times
    hooks = " and ".join(chain for chain, _ in chains.most_common() if chain)
    evidence = [f"They were dropped at netfilter's {hooks} hook."] if hooks else []
    rises = {name: network[name] for name in _CONNTRACK if 2 * network.get(name, 0) >= count}
    if rises:
        return [*evidence, f"It was conntrack, as {_CONNTRACK[next(iter(rises))]}: {_said(rises)}."]
    return evidence + ["conntrack's counters do not account for them, so it was a rule."] * bool(network)
