# SPDX-License-Identifier: MIT
"""Applications get exactly the bytes that were sent while the modules leave one node after another."""

from tests.support.lab import KVM, KVM_612, XEN, background, capsules, exchange, on
from tests.support.tracing import equip, everywhere, start_recorder

PORT = 7000


@on(soak=(KVM, KVM_612, XEN))
def test_unloading_node_by_node_in_mid_run(lab, tmp_path):
    def capsules_reaching_guest_b():
        lab.run("guest-b", f"tcpdump -Z root -n -i eth0 -c 40 -w /tmp/frames.pcap dst port {PORT}")
        return capsules(lab.pull("guest-b", "/tmp/frames.pcap", tmp_path / "frames.pcap"), PORT)

    equip(lab)
    lab.load_modules()
    # Waive the order rule, under which a flow's first large datagram would end its capsules.
    arguments = everywhere(lab, f"--lifted-to {lab.address('guest-b')}")
    lab.each(lambda node: start_recorder(lab, node, arguments[node]))
    program, _ = lab.each(lambda node: exchange(lab, node), ["guest-a", "guest-b"])
    place = f"{lab.address('guest-b')} {PORT}"
    with (
        background(lab, "guest-b", f"{program} serve {place}", ready="listening"),
        lab.start("guest-a", f"{program} send {place} 0 8 63 64 87 600 1230 1472 4000") as client,
    ):
        assert client.stdout.readline() == "sending\n", client.communicate(timeout=60)[1]
        # With only guest-a left, its capsules cross both hosts as padding.
        for gone in (["guest-b"], ["host-a", "host-b"]):
            lab.unload_modules(gone)
            assert {protocol for protocol, _ in capsules_reaching_guest_b()} == {6, 17}, f"without {gone}"
        lab.unload_modules(["guest-a"])
        assert capsules_reaching_guest_b() == []
        output, errors = client.communicate(timeout=60)
    assert client.returncode == 0, errors
    assert int(output.removesuffix(" intact\n")) >= 50
