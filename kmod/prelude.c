// SPDX-License-Identifier: GPL-2.0-only
#include "prelude.h"
#include "stamp.h"

/* A stamp for each point that could come early: the probes, and the fine points that see a packet. */
#define TC_COUNT_EARLY(number, symbol, name, group, kind, ...) \
	(TC_GROUP_##group == TC_GROUP_FINE && TC_KIND_##kind == TC_KIND_packet) +
enum { TC_PRELUDE_STAMPS = TC_POINTS(TC_COUNT_EARLY) TC_MAX_PROBES };

struct tc_prelude {
	struct {
		const void *key;	/* an skb or a socket; only compared */
		u64 tsc;
		u8 point;
	} __packed stamps[TC_PRELUDE_STAMPS];
	u8 count;
};

static struct tc_slots tc_preludes __read_mostly;
static DEFINE_PER_CPU(struct tc_prelude, tc_softirq_prelude);

static struct tc_prelude *tc_prelude(void)
{
	if (in_task())
		return tc_slots_get(&tc_preludes, current);
	return hardirq_count() || in_nmi() ? NULL : this_cpu_ptr(&tc_softirq_prelude);
}

/* A point that comes again replaces its own last stamp and no other. The stamps stay in order of time. */
void tc_prelude_add(const void *key, u8 point)
{
	struct tc_prelude *prelude = tc_prelude();
	unsigned int i, count, kept = 0;

	if (!prelude)
		return;
	count = min_t(unsigned int, READ_ONCE(prelude->count), TC_PRELUDE_STAMPS);
	/* TCP makes the skb after this point, so whatever is here was for another. */
	if (point == TC_POINT_TCP_TRANSMIT)
		count = 0;
	for (i = 0; i < count && kept < TC_PRELUDE_STAMPS - 1; i++)
		if (prelude->stamps[i].point != point)
			prelude->stamps[kept++] = prelude->stamps[i];
	prelude->stamps[kept].key = key;
	prelude->stamps[kept].tsc = tc_now();
	prelude->stamps[kept].point = point;
	prelude->count = kept + 1;
}

void tc_prelude_flush(const struct sk_buff *skb, struct tc_flight *flight)
{
	struct tc_prelude *prelude = tc_prelude();
	unsigned int i, count;

	if (!prelude)
		return;
	count = min_t(unsigned int, READ_ONCE(prelude->count), TC_PRELUDE_STAMPS);
	for (i = 0; flight && i < count; i++) {
		const void *key = prelude->stamps[i].key;

		/* A stamp from before the send was for an earlier user of the address. */
		if ((key == skb || key == skb->sk) && prelude->stamps[i].tsc >= flight->last)
			tc_flight_stamp(flight, prelude->stamps[i].point, prelude->stamps[i].tsc,
					tc_thread(), 0, 0);
	}
	prelude->count = 0;
}

void tc_prelude_reset(void)
{
	int cpu;

	tc_slots_clear(&tc_preludes);
	for_each_possible_cpu(cpu)
		memset(per_cpu_ptr(&tc_softirq_prelude, cpu), 0, sizeof(struct tc_prelude));
}

int tc_prelude_init(void)
{
	return tc_slots_init(&tc_preludes, tc_sizes.threads / 4, sizeof(struct tc_prelude), HZ);
}

void tc_prelude_uninit(void)
{
	tc_slots_uninit(&tc_preludes);
}
