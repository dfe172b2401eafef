/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A NIC's own stamps. They go to the ring in the NIC's nanoseconds, and the
 * analysis turns them into ticks by the recorder's readings of its clock.
 *
 * The problem: the kernel puts a transmit stamp on the error queue of the
 * skb's socket, whether that asked or not. The choice: an skb for which we ask
 * is first taken from its socket, as virtio-net and tun do with all of theirs.
 * That stays safe if the stamp comes after our hooks are gone. It frees the
 * socket's budget early, so we ask for one packet at a time on each NIC.
 * Where it can be wrong: a NIC with one slot skips another program's first
 * request if ours is under way. From that one on, we ask no more.
 */
#ifndef TC_HARDWARE_H
#define TC_HARDWARE_H

#include "device.h"
#include "hook.h"

extern struct tc_hook tc_hardware_hooks[];

/* After tc_devices_start(), and before any hook is attached. */
int tc_hardware_start(const struct tc_config *config);
/* For a device that is `stamping`, just before its driver gets the skb. */
void tc_hardware_transmit(struct tc_device *device, struct sk_buff *skb, u64 leg);

#endif
