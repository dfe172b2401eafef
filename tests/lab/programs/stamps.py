# SPDX-License-Identifier: MIT
"""An application's side of hardware stamps, for a lab host. It prints JSON.

stamps.py setting [TX RX]               eth0's setting, after setting it
stamps.py udp|tcp ADDRESS COUNT FLAGS   echoes through `traffic serve`, with these flags of SO_TIMESTAMPING
"""

import array
import contextlib
import fcntl
import json
import select
import socket
import struct
import sys
import time

SIOCSHWTSTAMP, SIOCGHWTSTAMP, SO_TIMESTAMPING = 0x89B0, 0x89B1, 37


def setting(*wanted):
    config = array.array("i", [0, *map(int, wanted or (0, 0))])
    request = struct.pack("16sP16x", b"eth0", config.buffer_info()[0])
    fcntl.ioctl(socket.socket(), SIOCSHWTSTAMP if wanted else SIOCGHWTSTAMP, request)
    return config[1:].tolist()


def stamps_in(messages):
    """The software stamp and the hardware stamp."""
    times = (struct.unpack("6q", data) for _, kind, data in messages if kind == SO_TIMESTAMPING)
    return [[t[0] * 10**9 + t[1], t[4] * 10**9 + t[5]] for t in times]


def echo(kind, address, count, flags):
    """`errors` has all that came on the error queue, and `woken` counts the wake-ups for it."""
    found = {"errors": [], "received": [], "woken": 0}
    own = socket.socket(type=socket.SOCK_STREAM if kind == "tcp" else socket.SOCK_DGRAM)
    own.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPING, int(flags))
    own.connect((address, 7000))
    poll = select.poll()
    poll.register(own, select.POLLIN)

    def wait(milliseconds):
        events = sum(event for _, event in poll.poll(milliseconds))
        found["woken"] += bool(events & select.POLLERR)
        with contextlib.suppress(BlockingIOError):
            while True:
                messages = own.recvmsg(2048, 1024, socket.MSG_ERRQUEUE | socket.MSG_DONTWAIT)[1]
                found["errors"] += stamps_in(messages) or [None]
        return events

    for number in range(int(count)):
        own.send(message := b"%064d" % number)
        while (events := wait(60_000)) and not events & select.POLLIN:
            pass
        data, messages, *_ = own.recvmsg(2048, 1024, socket.MSG_DONTWAIT)
        assert data == message
        found["received"] += stamps_in(messages)
        time.sleep(0.02)
    wait(200)
    return found


print(json.dumps(setting(*sys.argv[2:]) if sys.argv[1] == "setting" else echo(*sys.argv[1:])))
