# SPDX-License-Identifier: MIT
"""Run on a host: plug.py GUEST tap|macvtap DEVICE MAC gives a running guest another NIC.

The tap is made here and has no vhost; the macvtap must exist, and has.
"""

import json
import os
import socket
import sys

guest, kind, device, mac = sys.argv[1:]
monitor = socket.socket(socket.AF_UNIX)
monitor.connect(f"/run/lab/{guest}.qmp")
answers = monitor.makefile()


def ask(command, descriptors=(), **arguments):
    socket.send_fds(monitor, [json.dumps({"execute": command, "arguments": arguments}).encode()], descriptors)
    for answer in map(json.loads, answers):
        if "error" in answer:
            sys.exit(answer["error"]["desc"])
        if "return" in answer:
            return


ask("qmp_capabilities")
if kind == "macvtap":
    ask("getfd", [os.open(f"/dev/tap{socket.if_nametoindex(device)}", os.O_RDWR)], fdname="plugged")
    ask("netdev_add", type="tap", id="plugged", fd="plugged", vhost=True)
else:
    ask("netdev_add", type="tap", id="plugged", ifname=device, script="no", downscript="no", vhost=False)
ask("device_add", driver="virtio-net-pci", netdev="plugged", mac=mac, romfile="")
