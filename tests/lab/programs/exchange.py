# SPDX-License-Identifier: MIT
"""Runs on lab nodes: exchanges messages whose every byte both ends can predict, over UDP and TCP at once.

    exchange.py serve ADDRESS PORT [SLEEP]    SLEEP: seconds that a request lies unread
    exchange.py send ADDRESS PORT ROUNDS SIZE...    ROUNDS: 0 to go on until standard input ends

The server answers a wrong request with a wrong reply, so the client's verdict covers both directions.
With SLEEP, it notes in /tmp/unread the nanoseconds from the kernel's stamp on each request to its reading.
"""

import hashlib
import select
import socket
import struct
import sys
import threading
import time

HEADER = 8
BUFFER = 1 << 16
SO_TIMESTAMPNS = 35


def message(kind: bytes, number: int, size: int) -> bytes:
    header = number.to_bytes(4) + size.to_bytes(4)
    return header + hashlib.shake_128(kind + header).digest(size - HEADER)


def answer(connection: socket.socket, sleep: float) -> None:
    while select.select([connection], [], []):
        time.sleep(sleep)
        request, stamps, _, peer = connection.recvmsg(BUFFER, 64)
        read_ns = time.time_ns()
        if not request:
            return
        for *_, stamp in stamps:
            seconds, ns = struct.unpack("qq", stamp)
            with open("/tmp/unread", "a") as log:
                print("udp" if peer else "tcp", read_ns - seconds * 10**9 - ns, file=log)
        number, size = int.from_bytes(request[:4]), min(int.from_bytes(request[4:8]), BUFFER)
        while peer is None and len(request) < size and (more := connection.recv(BUFFER)):
            request += more
        reply = message(b"reply", number, size) if request == message(b"request", number, size) else b"wrong"
        connection.sendto(reply, peer) if peer else connection.sendall(reply)


def serve(address: str, port: int, sleep: float = 0) -> None:
    listener = socket.create_server((address, port))
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind((address, port))
    for each in (listener, udp):
        each.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, sleep > 0)
    threading.Thread(target=answer, args=(udp, sleep), daemon=True).start()
    print("listening", flush=True)
    while True:
        threading.Thread(target=answer, args=(listener.accept()[0], sleep), daemon=True).start()


def send(address: str, port: int, rounds: int, sizes: list[int]) -> None:
    connections = [socket.socket(type=kind) for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM)]
    for connection in connections:
        connection.settimeout(20)
        connection.connect((address, port))
    print("sending", flush=True)
    number = 0
    for _ in range(rounds) if rounds else iter(lambda: select.select([sys.stdin], [], [], 0)[0], [sys.stdin]):
        for size in sizes:
            for connection in connections:
                number += 1
                connection.sendall(message(b"request", number, size))
                reply = connection.recv(BUFFER)
                while connection.type == socket.SOCK_STREAM and reply != b"wrong" and 0 < len(reply) < size:
                    reply += connection.recv(BUFFER)
                if reply != message(b"reply", number, size):
                    sys.exit(f"message {number} of {size} bytes, {connection.type!r}: got {reply[:80]!r}")
    print(number, "intact")


if __name__ == "__main__":
    mode, address, port, *numbers = sys.argv[1:]
    if mode == "serve":
        serve(address, int(port), *map(float, numbers))
    else:
        send(address, int(port), int(numbers[0]), [int(size) for size in numbers[1:]])
