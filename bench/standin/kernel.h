/* SPDX-License-Identifier: MIT */
/* The kernel's side of the protocol in kmod/abi.h, on shared memory. */
#ifndef KERNEL_H
#define KERNEL_H

#include <stdint.h>

#include "abi.h"

#define RING_RECORDS	((4096 << 10) / sizeof(struct tc_record))	/* the default ring_kib */

/*
 * Before fork(). From then on, the recorder finds these rings in place of
 * /proc/timecapsule. on_start() is called when it first waits for them.
 */
void kernel_load(unsigned int cpus, void (*on_start)(void));
/* In the writer, after fork(), which leaves the rings to be faulted in again. */
void kernel_touch(void);
uint64_t kernel_used(unsigned int cpu);
void kernel_write(unsigned int cpu, unsigned int count, uint64_t ns);

#endif
