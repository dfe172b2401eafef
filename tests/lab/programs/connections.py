# SPDX-License-Identifier: MIT
"""Ways in which TCP connections begin, talk and end. Each has a port of its own.

connections.py serve | connections.py ask ADDRESS...
"""

import contextlib
import select
import socket
import struct
import sys
import threading
import time

HALF_CLOSED, GREETS, RESETS, STALLS, THREADS, PIPELINED, FULL = range(12001, 12008)
REFUSED, INPUT_DROPS, OUTPUT_DROPS = range(12008, 12011)
LARGE = 200_000


def take(peer, size):
    return peer.recv(size, socket.MSG_WAITALL)


def answer(port, peer):
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if port == RESETS:
        take(peer, 10)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    elif port == GREETS:
        peer.send(bytes(20))
    elif port == STALLS:
        time.sleep(0.6)
        take(peer, LARGE)
        peer.send(bytes(20))
    else:
        while take(peer, 30):
            peer.send(bytes(20))
            peer.send(bytes(20))
    peer.close()


def listen(port):
    door = socket.create_server(
        ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=0 if port == FULL else 64
    )
    door.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
    return door


def serve(port, door):
    while port != FULL:
        select.select([door], [], [])
        time.sleep(0.3 * (port == GREETS))
        threading.Thread(target=answer, args=(port, door.accept()[0])).start()
    threading.Event().wait()


def talk(address, port):
    with contextlib.suppress(OSError), socket.create_connection((address, port), 0.4) as peer:
        peer.settimeout(None)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if port == HALF_CLOSED:
            peer.send(bytes(30))
            peer.shutdown(socket.SHUT_WR)
            time.sleep(0.2)
            take(peer, 40)
        elif port in (GREETS, RESETS, STALLS):
            peer.sendall(bytes({GREETS: 0, RESETS: 10, STALLS: LARGE}[port]))
            take(peer, 20)
        elif port == THREADS:
            for _ in range(5):
                for _ in range(3):
                    peer.send(bytes(10))
                take(peer, 40)
        elif port == PIPELINED:
            peer.send(bytes(30))
            for _ in range(10):
                peer.recv(1, socket.MSG_PEEK)
                peer.send(bytes(30))
                take(peer, 40)
            take(peer, 40)


if __name__ == "__main__" and sys.argv[1] == "serve":
    for port, door in [(port, listen(port)) for port in range(FULL, HALF_CLOSED - 1, -1)]:
        threading.Thread(target=serve, args=(port, door)).start()
    threading.Event().wait()
elif __name__ == "__main__":
    talk(sys.argv[2], FULL)  # nobody accepts it, so the queue is full from here on
    ports = [*range(HALF_CLOSED, OUTPUT_DROPS + 1), *[THREADS] * 3, *[INPUT_DROPS, OUTPUT_DROPS, REFUSED] * 2]
    for address in sys.argv[2:]:
        threads = [threading.Thread(target=talk, args=(address, port)) for port in ports]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
