/* SPDX-License-Identifier: GPL-2.0-only */
/* Name records: text for the numbers in other records, repeated once a second. */
#ifndef TC_NAMES_H
#define TC_NAMES_H

#include <linux/sched.h>

#include "packet.h"
#include "ring.h"

#define TC_NAMES_CACHED 256

struct tc_named {
	u64 tag;
	unsigned long until;
};

DECLARE_PER_CPU(struct tc_named [TC_NAMES_CACHED], tc_named);

void tc_names_reset(void);
u32 tc_name_address(const void *address);
void tc_name_write(u8 kind, u32 key, u32 variant, const void *text, size_t size);

static __always_inline struct tc_named *tc_name_entry(u8 kind, u32 key)
{
	return this_cpu_ptr(&tc_named[(key + kind * 61) % TC_NAMES_CACHED]);
}

static __always_inline u64 tc_name_tag(u8 kind, u32 key, u32 variant)
{
	return (u64)(variant + kind) << 32 | key;
}

/* variant changes when the name does. */
static __always_inline bool tc_name_due(u8 kind, u32 key, u32 variant)
{
	const struct tc_named *named = tc_name_entry(kind, key);

	return unlikely(named->tag != tc_name_tag(kind, key, variant) ||
			time_after(jiffies, named->until));
}

static __always_inline void tc_name_task(const struct task_struct *task)
{
	u32 variant = *(const u32 *)task->comm;

	if (task->pid && tc_name_due(TC_NAME_TASK, task->pid, variant))
		tc_name_write(TC_NAME_TASK, task->pid, variant, task->comm,
			      strnlen(task->comm, TASK_COMM_LEN));
}

static __always_inline void tc_name_flow(const struct tc_packet *packet)
{
	if (tc_name_due(TC_NAME_FLOW, packet->flow, 0))
		tc_name_write(TC_NAME_FLOW, packet->flow, 0, &packet->tuple, sizeof(packet->tuple));
}

#endif
