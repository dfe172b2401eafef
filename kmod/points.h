/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The table of points. Numbers travel in capsules between nodes of different
 * releases, so a number is never reused.
 *
 * group:  the annotation bit that turns the point on.
 * kind:   packet    the hook sees the packet; these define a journey's order
 *         handover  an event of a queue or thread, copied to the packets of its
 *                   batch; it counts only where it lies between its neighbours
 *         socket    a range of a TCP stream's bytes
 *         aside     happens beside the packet's path, and ends no segment
 *         event     belongs to no packet
 * layer:  of the segment that ends here and began on this node; "node" stands
 *         for guest or host, by the node's role
 * across: of the segment that ends here and began on another node
 * traits: whatever else the analysis must know of the point; most have none.
 *         analysis/formats/points.py explains each, and reads them from here.
 */
#ifndef TC_POINTS_H
#define TC_POINTS_H

#define TC_GROUP_BOUNDARY	0x01
#define TC_GROUP_DEFAULT	0x02
#define TC_GROUP_FINE		0x04
#define TC_GROUP_PROBE		0x08
#define TC_GROUP_SCHED		0x10
#define TC_GROUP_STACKS		0x20
#define TC_GROUP_HARDWARE	0x40

enum tc_point_kind { TC_KIND_packet, TC_KIND_handover, TC_KIND_socket, TC_KIND_aside, TC_KIND_event };

/* X(number, symbol, name, group, kind, layer, across, traits...) */
#define TC_POINTS(X) \
	X(1, SOCKET_SEND, "socket.send", BOUNDARY, packet, node, node, TCP_SEND, IN_SOCKET) \
	X(2, QDISC_ENQUEUE, "qdisc.enqueue", DEFAULT, packet, node, node, QUEUE_START) \
	X(3, DRIVER_TRANSMIT, "driver.transmit", BOUNDARY, packet, node, node, EXIT, FRONTEND) \
	X(4, NIC_TRANSMIT, "nic.transmit", BOUNDARY, packet, node, node, EXIT, NIC) \
	X(5, DEVICE_TRANSMIT, "device.transmit", DEFAULT, packet, node, node) \
	X(6, NIC_INTERRUPT, "nic.interrupt", DEFAULT, handover, node, wire, \
	  TURN(6), POLL_START, IN_INTERRUPT) \
	X(7, NIC_RECEIVE, "nic.receive", BOUNDARY, packet, node, wire, \
	  ENTRY, NIC, QUEUE_END, POLLED) \
	X(8, GUEST_INTERRUPT, "guest.interrupt", DEFAULT, handover, node, hypervisor, \
	  TURN(5), POLL_START, WAKES_GUEST, IN_INTERRUPT) \
	X(9, DRIVER_RECEIVE, "driver.receive", BOUNDARY, packet, node, hypervisor, \
	  ENTRY, FRONTEND, QUEUE_END, POLLED, WAKES_GUEST) \
	X(10, DEVICE_RECEIVE, "device.receive", FINE, packet, node, wire) \
	X(11, SOCKET_ENQUEUE, "socket.enqueue", DEFAULT, packet, node, node, \
	  TCP_RECEIVE, READABLE) \
	X(12, SOCKET_READ, "socket.read", BOUNDARY, packet, node, node, \
	  TCP_RECEIVE, DELIVERED, BY_READER) \
	X(13, TCP_OUT_OF_ORDER, "tcp.out_of_order", BOUNDARY, socket, node, node, TCP_RECEIVE) \
	X(14, ICMP_RECEIVE, "icmp.receive", BOUNDARY, packet, node, node, DELIVERED) \
	X(15, DROP, "drop", BOUNDARY, packet, node, node, DROPPED) \
	X(16, OVS_UPCALL, "ovs.upcall", DEFAULT, packet, node, node) \
	X(17, OVS_EXECUTE, "ovs.execute", DEFAULT, packet, node, node) \
	X(18, NEIGHBOUR_WAIT, "neighbour.wait", DEFAULT, packet, node, node) \
	X(19, SOCKET_CONNECT, "socket.connect", BOUNDARY, socket, node, node, TCP_SEND) \
	X(20, TCP_HANDSHAKE, "tcp.handshake", BOUNDARY, packet, node, node, DELIVERED) \
	X(21, TCP_RESET, "tcp.reset", BOUNDARY, packet, node, node, DELIVERED) \
	X(22, SOCKET_ACCEPT, "socket.accept", BOUNDARY, socket, node, node, \
	  TCP_RECEIVE, READABLE, BY_READER) \
	X(23, NIC_HARDWARE_TRANSMIT, "nic.hardware_transmit", HARDWARE, packet, node, node, \
	  EXIT, NIC, BY_NIC) \
	X(24, NIC_HARDWARE_RECEIVE, "nic.hardware_receive", HARDWARE, packet, node, wire, \
	  ENTRY, NIC, BY_NIC) \
	X(32, VHOST_KICK, "vhost.kick", BOUNDARY, handover, hypervisor, hypervisor, \
	  TURN(0), BY_VCPU) \
	X(33, VHOST_WORKER, "vhost.worker", DEFAULT, handover, backend, backend, \
	  TURN(1), POLL_START, BY_BACKEND) \
	X(34, TAP_RECEIVE, "tap.receive", BOUNDARY, packet, backend, backend, \
	  ENTRY, BACKEND, QUEUE_END, POLLED, BY_BACKEND) \
	X(35, TAP_ENQUEUE, "tap.enqueue", BOUNDARY, packet, node, node, \
	  EXIT, BACKEND, BACKEND_QUEUE) \
	X(36, VHOST_DEQUEUE, "vhost.dequeue", BOUNDARY, packet, backend, backend, \
	  EXIT, BACKEND, QUEUE_END, BY_BACKEND) \
	X(37, VHOST_SIGNAL, "vhost.signal", BOUNDARY, handover, backend, backend, \
	  TURN(2), SIGNAL, BY_BACKEND) \
	X(38, VCPU_INTERRUPT, "vcpu.interrupt", FINE, handover, hypervisor, hypervisor, TURN(3)) \
	X(39, VCPU_RUN, "vcpu.run", DEFAULT, handover, hypervisor, hypervisor, TURN(4), BY_VCPU) \
	X(48, NETBACK_EVENT, "netback.event", BOUNDARY, handover, hypervisor, hypervisor, \
	  TURN(0), IN_INTERRUPT) \
	X(49, NETBACK_POLL, "netback.poll", DEFAULT, handover, backend, backend, \
	  TURN(1), POLL_START) \
	X(50, VIF_RECEIVE, "vif.receive", BOUNDARY, packet, backend, backend, \
	  ENTRY, BACKEND, QUEUE_END, POLLED) \
	X(51, NETBACK_ENQUEUE, "netback.enqueue", BOUNDARY, packet, node, node, \
	  EXIT, BACKEND, BACKEND_QUEUE) \
	X(52, NETBACK_COPY, "netback.copy", BOUNDARY, packet, backend, backend, \
	  EXIT, BACKEND, QUEUE_END, BY_BACKEND) \
	X(53, NETBACK_NOTIFY, "netback.notify", BOUNDARY, handover, backend, backend, \
	  TURN(2), SIGNAL, BY_BACKEND) \
	X(64, SYSCALL_ENTER, "syscall.enter", FINE, packet, node, node, TCP_SEND) \
	X(65, SOCKET_COPIED, "socket.copied", FINE, packet, node, node, TCP_SEND, IN_SOCKET) \
	X(66, TCP_TRANSMIT, "tcp.transmit", FINE, packet, node, node) \
	X(67, IP_BUILT, "ip.built", FINE, packet, node, node) \
	X(68, IP_LOCAL_OUT, "netfilter.local_out", FINE, packet, node, node) \
	X(69, IP_POST_ROUTING, "netfilter.post_routing", FINE, packet, node, node) \
	X(70, DRIVER_RETURN, "driver.return", FINE, aside, node, node) \
	X(71, TRANSMIT_COMPLETE, "transmit.complete", FINE, aside, node, node) \
	X(72, TCP_ACK, "tcp.ack", FINE, aside, node, node) \
	X(73, NAPI_POLL, "napi.poll", FINE, handover, node, wire, TURN(7), POLL_START) \
	X(74, BRIDGE_RECEIVE, "bridge.receive", FINE, packet, node, node) \
	X(75, OVS_RECEIVE, "ovs.receive", FINE, packet, node, node) \
	X(76, IP_FORWARD, "ip.forward", FINE, packet, node, node) \
	X(77, IP_RECEIVE, "ip.receive", FINE, packet, node, node) \
	X(78, UDP_RECEIVE, "udp.receive", FINE, packet, node, node) \
	X(79, TCP_RECEIVE, "tcp.receive", FINE, packet, node, node) \
	X(80, SOCKET_BACKLOG, "socket.backlog", FINE, packet, node, node) \
	X(81, READER_WOKEN, "reader.woken", FINE, handover, node, node, \
	  TCP_RECEIVE, READABLE, BY_READER) \
	X(128, SCHED_SWITCH, "sched.switch", SCHED, event, node, node, THREAD_IN_ID) \
	X(129, SCHED_WAKE, "sched.wake", SCHED, event, node, node, THREAD_IN_ID) \
	X(130, CGROUP_THROTTLE, "cgroup.throttle", SCHED, event, node, node, THREAD_IN_B) \
	X(131, CGROUP_UNTHROTTLE, "cgroup.unthrottle", SCHED, event, node, node, THREAD_IN_B) \
	X(132, CPU_IDLE, "cpu.idle", SCHED, event, node, node) \
	X(133, VCPU_HALT, "vcpu.halt", SCHED, event, node, node, THREAD_IN_B) \
	X(134, VCPU_EXIT, "vcpu.exit", SCHED, event, node, node, THREAD_IN_B) \
	X(135, TSC_OFFSET, "tsc.offset", BOUNDARY, event, node, node, CLOCK) \
	X(136, STOLEN_TIME, "stolen.time", SCHED, event, node, node) \
	X(137, CLOCK_RESUME, "clock.resume", BOUNDARY, event, node, node, CLOCK) \
	X(138, TCP_OVERFLOW, "tcp.overflow", BOUNDARY, event, node, node) \
	X(139, TCP_ACCEPTED, "tcp.accepted", BOUNDARY, event, node, node, THREAD_IN_ID) \
	X(140, TCP_CLOSE, "tcp.close", BOUNDARY, event, node, node, THREAD_IN_ID) \
	X(141, TCP_STATE, "tcp.state", DEFAULT, event, node, node) \
	X(142, CPU_SAMPLE, "cpu.sample", STACKS, event, node, node, THREAD_IN_B) \
	X(143, THREAD_SLEPT, "thread.slept", STACKS, event, node, node, THREAD_IN_B) \
	X(144, VCPU_OUTSIDE, "vcpu.outside", STACKS, event, node, node, THREAD_IN_B) \
	X(145, NIC_DEFERRED, "nic.deferred", DEFAULT, event, node, node) \
	X(146, NEIGHBOUR_SOUGHT, "neighbour.sought", DEFAULT, event, node, node) \
	X(147, NIC_CLOCK, "nic.clock", HARDWARE, event, node, node, CLOCK) \
	X(148, LEG_SLOW, "leg.slow", BOUNDARY, event, node, node)

/* Points added with --probe take the numbers from here up. */
#define TC_POINT_PROBE	224

#define TC_POINT_NUMBER(number, symbol, ...) TC_POINT_##symbol = number,
enum tc_point { TC_POINT_NONE, TC_POINTS(TC_POINT_NUMBER) };

#endif
