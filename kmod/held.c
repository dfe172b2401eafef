// SPDX-License-Identifier: GPL-2.0-only
#include <linux/module.h>

#include "held.h"
#include "histogram.h"
#include "names.h"
#include "slots.h"

/* The node writes at most 10 legs a second for each class of length, after a burst. */
#define TC_SLOW_COST	(HZ / 10)
#define TC_SLOW_BURST	32
/* The analysis explains a slow leg by what sets it apart, so the next ordinary ones on its way are written too. */
#define TC_COMPARED	3
#define TC_COMPARING_BITS 6

struct tc_comparing {
	u32 way;
	u32 left;
	u64 after;	/* those that began before this were held up with the slow one */
};

/* Every CPU reads these, and they change only as often as legs are written. */
static unsigned long tc_slow_spent_until[TC_LENGTH_CLASSES] __read_mostly;
static struct tc_comparing tc_comparing[1 << TC_COMPARING_BITS] __read_mostly;
static struct tc_slots tc_waiting __read_mostly;

/* Tells apart where legs come from and go to. A flow may be too short to have a next packet. */
static __always_inline u32 tc_way_of(const struct tc_held_leg *leg)
{
	return __hash_32(leg->from_vm << 20 ^ leg->to_vm << 9 ^ leg->begin.point << 1 ^ (leg->begin.a & TC_LEG_LOCAL));
}

static __always_inline struct tc_comparing *tc_comparing_of(const struct tc_held_leg *leg)
{
	return &tc_comparing[tc_way_of(leg) >> (32 - TC_COMPARING_BITS)];
}

/* What has not been written yet. */
static void __tc_held_write(struct tc_held_leg *leg, unsigned int count)
{
	unsigned int i;

	if (!leg->written) {
		for (i = 0; i < TC_FLOW_PIECES; i++) {
			struct tc_record piece = tc_flow_piece(leg->begin.b, &leg->tuple, i, leg->begin.tsc);

			__tc_ring_keep(&piece);
		}
		__tc_ring_keep(&leg->begin);
	}
	for (i = leg->written; i < count; i++) {
		const struct tc_held_stamp *stamp = &leg->stamps[i];

		__tc_ring_keep(&(struct tc_record){ stamp->tsc, leg->begin.id, TC_RECORD_STAMP, stamp->point,
						    stamp->count, stamp->thread, stamp->detail });
	}
	leg->written = count;
}

static bool tc_held_is_chosen(const struct tc_held_leg *leg, s64 length)
{
	struct tc_comparing *comparing = tc_comparing_of(leg);
	u32 left = READ_ONCE(comparing->left);

	if (length <= (s64)tc_settings.slow) {
		if (!left || READ_ONCE(comparing->way) != tc_way_of(leg) ||
		    (s64)(leg->stamps[0].tsc - READ_ONCE(comparing->after)) < 0)
			return false;
		WRITE_ONCE(comparing->left, left - 1);
		return true;
	}
	/* A leg that is passed over here gets another chance at each later point. */
	if (!tc_afford(&tc_slow_spent_until[tc_length_class(length, tc_settings.slow)], TC_SLOW_COST, TC_SLOW_BURST))
		return false;
	WRITE_ONCE(comparing->way, tc_way_of(leg));
	WRITE_ONCE(comparing->left, min_t(u32, left + TC_COMPARED, TC_COMPARED * TC_SLOW_BURST));
	WRITE_ONCE(comparing->after, leg->stamps[0].tsc + length);
	return true;
}

static noinline void __tc_held_consider(struct tc_held_leg *leg, unsigned int count, s64 length)
{
	bool slow = length > (s64)tc_settings.slow, shown = leg->slow && leg->written;

	if (slow && !leg->slow)
		tc_count(slow_legs);
	leg->slow = slow;
	if (!leg->written && !tc_held_is_chosen(leg, length))
		return;
	__tc_held_write(leg, count);
	if (!slow)
		return;
	if (!shown)
		tc_count(slow_written);
	__tc_ring_keep(&(struct tc_record){ leg->stamps[count - 1].tsc, leg->begin.id, TC_RECORD_EVENT,
					    TC_POINT_LEG_SLOW, .c = length });
	tc_ring_call_reader();
}

static __always_inline void __tc_held_settle(struct tc_held_leg *leg)
{
	unsigned long i = leg->counted, count = min_t(unsigned long, READ_ONCE(leg->count), TC_HELD_STAMPS);
	const struct tc_held_stamp *stamps = leg->stamps;
	s64 length;

	if (i >= count)
		return;
	if (!i) {
		tc_count(settled);
		i = 1;
	}
	leg->counted = count;
	for (; i < count; i++)
		__tc_histogram_add((u64)(i < leg->joined ? leg->from_vm : leg->to_vm) << 16 |
				   (u64)stamps[i - 1].point << 8 | stamps[i].point, stamps[i].tsc - stamps[i - 1].tsc);
	length = stamps[count - 1].tsc - stamps[0].tsc;
	if (unlikely(length > (s64)tc_settings.slow || leg->written || READ_ONCE(tc_comparing_of(leg)->left)))
		__tc_held_consider(leg, count, length);
}

noinline void tc_held_settle(struct tc_held_leg *leg)
{
	unsigned long flags;

	local_irq_save(flags);
	__tc_held_settle(leg);
	local_irq_restore(flags);
}

void tc_held_pass(struct tc_held_leg *leg, const void *owner)
{
	struct tc_held_leg *copy;

	if (!leg)
		return;
	if (leg->counted != leg->count)
		tc_held_settle(leg);
	copy = tc_slots_get(&tc_waiting, owner);
	if (copy)
		memcpy(copy, leg, offsetof(struct tc_held_leg, stamps[min_t(u8, READ_ONCE(leg->count), TC_HELD_STAMPS)]));
}
EXPORT_SYMBOL_GPL(tc_held_pass);

struct tc_held_leg *tc_held_waiting(const void *owner, u64 id)
{
	struct tc_held_leg *leg = tc_slots_find(&tc_waiting, owner);

	return leg && leg->begin.id == id ? leg : NULL;
}
EXPORT_SYMBOL_GPL(tc_held_waiting);

void tc_held_go_on(const void *owner, u64 id, u8 point, u64 tsc, u32 thread, u32 count)
{
	struct tc_held_leg *leg = tc_held_waiting(owner, id);
	unsigned long flags;

	if (!leg) {
		tc_count(stamps_unheld);
		return;
	}
	tc_held_add(leg, TC_HELD_STAMPS, point, tsc, thread, count, 0);
	local_irq_save(flags);
	__tc_held_settle(leg);
	local_irq_restore(flags);
}
EXPORT_SYMBOL_GPL(tc_held_go_on);

int tc_held_start(void)
{
	int class, err = tc_slots_init(&tc_waiting, tc_sizes.streams, sizeof(struct tc_held_leg), 10 * HZ);

	if (!err)
		tc_slots_clear(&tc_waiting);
	for (class = 0; class < TC_LENGTH_CLASSES; class++)
		tc_slow_spent_until[class] = jiffies;
	memset(tc_comparing, 0, sizeof(tc_comparing));
	return err;
}

void tc_held_free(void)
{
	tc_slots_uninit(&tc_waiting);
}
