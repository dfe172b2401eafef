/* SPDX-License-Identifier: GPL-2.0-only */
/* Name records: text for the numbers in other records, repeated once a second. */
#ifndef TC_NAMES_H
#define TC_NAMES_H

#include <linux/sched.h>

#include "packet.h"
#include "ring.h"

/* As many as one per-CPU allocation can hold. */
#define TC_NAMES_CACHED 4096

/*
 * A name is due when the tag in its slot is not its own. Tags change at least
 * once a second, and before a ring that overwrites comes round to the name.
 */
extern u64 __percpu *tc_named;

int tc_names_init(void);
void tc_names_uninit(void);
void tc_names_reset(void);
u32 tc_name_address(const void *address);
/* Never an address. Returns the length. */
int tc_print_function(char *text, size_t size, const void *address);
void __cold tc_name_write(u8 kind, u32 key, u64 variant, const void *text, size_t size);
tc_rare void tc_name_write_task(const struct task_struct *task);
tc_rare void tc_name_write_flow(const struct tc_packet *packet);

static __always_inline unsigned int tc_name_index(u8 kind, u32 key)
{
	return (key + (kind - TC_NAME_TASK) * 61) % TC_NAMES_CACHED;
}

/* The kind is left out: one key has a different slot for each. */
static __always_inline u64 tc_name_tag(u32 key, u64 variant)
{
	unsigned long now = jiffies;

	return ((u64)key << 32 ^ variant) + now / rounddown_pow_of_two(HZ) + __this_cpu_read(tc_rings.turns);
}

/* variant changes when the name does. */
static __always_inline bool tc_name_due(u8 kind, u32 key, u64 variant)
{
	return unlikely(__this_cpu_read(tc_named[tc_name_index(kind, key)]) != tc_name_tag(key, variant));
}

#define TC_FLOW_PIECES DIV_ROUND_UP(sizeof(struct tc_tuple), 16)

static __always_inline struct tc_record tc_flow_piece(u32 flow, const struct tc_tuple *tuple, u16 piece, u64 tsc)
{
	const u64 *words = (const u64 *)tuple + 2 * piece;

	return (struct tc_record){
		tsc, words[0], TC_RECORD_NAME, TC_NAME_FLOW, piece, flow, piece + 1 < TC_FLOW_PIECES ? words[1] : 0
	};
}

static __always_inline u64 tc_name_variant(const struct task_struct *task)
{
	return *(const u64 *)task->comm;
}

static __always_inline void tc_name_task(const struct task_struct *task)
{
	if (tc_name_due(TC_NAME_TASK, task->pid, tc_name_variant(task)))
		tc_rarely1(tc_name_write_task, task);
}

static __always_inline void tc_name_flow(const struct tc_packet *packet)
{
	if (tc_name_due(TC_NAME_FLOW, packet->flow, 0))
		tc_rarely1(tc_name_write_flow, packet);
}

#endif
