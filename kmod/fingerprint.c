// SPDX-License-Identifier: GPL-2.0-only
#include <linux/workqueue.h>

#include "fingerprint.h"
#include "ring.h"

#define TC_NEAR_FINGERPRINTS	1024
#define TC_NEAR_WAYS		2
#define TC_SHARED_WAYS		4

/* Values of tc_splits. */
#define TC_SPLITS_OLD	1
#define TC_SPLITS_NEW	2

/* CPUs may tear one between them. The pointer is always into the table, and the rest is checked. */
struct tc_fingerprint {
	u32 tag;
	u32 check;		/* the tag, XORed with the low half of the leg's id */
	struct tc_flight *flight;
};

union tc_splits tc_splits __read_mostly;

static struct tc_fingerprint __percpu *tc_near __read_mostly;
static struct tc_table tc_shared __read_mostly;

static __always_inline struct tc_fingerprint *tc_near_ways(u32 tag)
{
	return this_cpu_ptr(tc_near) + tag % (TC_NEAR_FINGERPRINTS / TC_NEAR_WAYS) * TC_NEAR_WAYS;
}

static struct tc_fingerprint *tc_shared_ways(u32 tag)
{
	return (struct tc_fingerprint *)tc_shared.start + (tag & (tc_sizes.flights - 1)) * TC_SHARED_WAYS;
}

/* The entry's leg, if that can still fork. Only one in the shared table can have been parked. */
static __always_inline struct tc_flight *tc_fingerprint_leg(const struct tc_fingerprint *entry, u32 tag,
							    bool shared)
{
	struct tc_flight *flight = READ_ONCE(entry->flight);
	u32 leg = READ_ONCE(entry->check) ^ tag;

	if (!flight)
		return NULL;
	if ((u32)flight->id != leg || !READ_ONCE(*flight->key))
		flight = shared ? tc_slots_find(&tc_flights, (void *)TC_WEAK_KEY(leg)) : NULL;
	return flight && flight->state <= TC_FLIGHT_UPCALL ? flight : NULL;
}

static __always_inline struct tc_flight *tc_fingerprints_find(const struct tc_fingerprint *ways, u32 tag,
							      bool shared)
{
	unsigned int way;

	for (way = 0; way < (shared ? TC_SHARED_WAYS : TC_NEAR_WAYS); way++) {
		struct tc_flight *flight =
			ways[way].tag == tag ? tc_fingerprint_leg(&ways[way], tag, shared) : NULL;

		if (flight)
			return flight;
	}
	return NULL;
}

__always_inline void tc_fingerprints_note(struct tc_flight *flight)
{
	u32 tag = flight->fingerprint ^ flight->flow;
	struct tc_fingerprint *ways = tc_near_ways(tag);

	ways[1] = ways[0];
	ways[0] = (struct tc_fingerprint){ tag, tag ^ flight->id, flight };
}

/* A clone does not push its original out, which may be cloned again. */
void tc_fingerprints_follow(struct tc_flight *flight)
{
	u32 tag = flight->fingerprint ^ flight->flow;

	if (!tc_fingerprints_find(tc_near_ways(tag), tag, false))
		tc_fingerprints_note(flight);
}

/* The newest leg with a fingerprint wins. A flow of 0 stands for any. */
void tc_fingerprints_share(struct tc_flight *flight, u32 fingerprint, u32 flow)
{
	u32 tag = fingerprint ^ flow;
	struct tc_fingerprint *ways = tc_shared_ways(tag);
	unsigned int way = 0;

	while (way < TC_SHARED_WAYS && ways[way].tag != tag && tc_fingerprint_leg(&ways[way], ways[way].tag, true))
		way++;
	if (way == TC_SHARED_WAYS) {
		tc_count(displaced);
		way = flight->id % TC_SHARED_WAYS;
	}
	ways[way].tag = tag;
	WRITE_ONCE(ways[way].check, tag ^ flight->id);
	WRITE_ONCE(ways[way].flight, flight);
}

static struct tc_flight *tc_fingerprints_find_shared(u32 fingerprint, u32 flow)
{
	return tc_fingerprints_find(tc_shared_ways(fingerprint ^ flow), fingerprint ^ flow, true);
}

struct tc_flight *tc_fingerprints_parent(const struct sk_buff *skb, const struct tc_packet *packet,
					 const void **key)
{
	u32 tag = packet->fingerprint ^ packet->flow;
	struct tc_flight *parent = tc_fingerprints_find(tc_near_ways(tag), tag, false);

	/* Unless this is a clone of it, what is near may be just a like segment of the same parent. */
	if (!parent || parent->head != skb->head)
		parent = tc_fingerprints_find_shared(packet->fingerprint, packet->flow) ?: parent;
	/* Between reassembly and the next hook, NAT may have changed the flow unseen. */
	if (!parent && tc_splits_expected())
		parent = tc_fingerprints_find_shared(packet->fingerprint, 0);
	if (!parent || parent->protocol != packet->protocol)
		return NULL;
	*key = (void *)READ_ONCE(*parent->key);
	return *key ? parent : NULL;
}

/* The leg is in the table already, and has its flags. */
void tc_expect_splits(u8 protocol)
{
	u32 *splits = protocol == IPPROTO_TCP ? &tc_splits.tcp : &tc_splits.datagrams;

	/* Either tc_splits_lapse() finds the leg, or we find what it has written. */
	smp_mb();
	if (READ_ONCE(*splits) != TC_SPLITS_NEW)
		WRITE_ONCE(*splits, TC_SPLITS_NEW);
}

static bool tc_may_split(const struct tc_flight *flight)
{
	return flight->flags & (TC_LEG_GSO | TC_LEG_FRAGMENT) && flight->state <= TC_FLIGHT_UPCALL;
}

static bool tc_tcp_may_split(const void *value)
{
	return tc_may_split(value) && ((const struct tc_flight *)value)->protocol == IPPROTO_TCP;
}

static bool tc_datagram_may_split(const void *value)
{
	return tc_may_split(value) && !tc_tcp_may_split(value);
}

static void tc_splits_age(u32 *splits, bool (*may_split)(const void *value))
{
	if (cmpxchg(splits, TC_SPLITS_NEW, TC_SPLITS_OLD) == TC_SPLITS_OLD && !tc_slots_any(&tc_flights, may_split))
		cmpxchg(splits, TC_SPLITS_OLD, 0);
}

/* While splits are expected, packets with no leg are parsed in search of one. So that must not last. */
static void tc_splits_lapse(struct work_struct *work)
{
	tc_splits_age(&tc_splits.tcp, tc_tcp_may_split);
	tc_splits_age(&tc_splits.datagrams, tc_datagram_may_split);
	queue_delayed_work(system_power_efficient_wq, to_delayed_work(work), HZ);
}

static DECLARE_DEFERRABLE_WORK(tc_lapse_work, tc_splits_lapse);

/* The last recording's entries may point into an in-flight table that has since been freed. */
void tc_fingerprints_start(void)
{
	int cpu;

	for_each_possible_cpu(cpu)
		memset(per_cpu_ptr(tc_near, cpu), 0, TC_NEAR_FINGERPRINTS * sizeof(struct tc_fingerprint));
	memset(tc_shared.start, 0, (size_t)tc_shared.count * PAGE_SIZE);
	tc_splits.any = 0;
	queue_delayed_work(system_power_efficient_wq, &tc_lapse_work, HZ);
}

void tc_fingerprints_stop(void)
{
	cancel_delayed_work_sync(&tc_lapse_work);
}

int tc_fingerprints_init(void)
{
	tc_near = __alloc_percpu(TC_NEAR_FINGERPRINTS * sizeof(struct tc_fingerprint), SMP_CACHE_BYTES);
	if (tc_near &&
	    tc_table_alloc(&tc_shared, (size_t)tc_sizes.flights * TC_SHARED_WAYS * sizeof(struct tc_fingerprint)))
		return 0;
	free_percpu(tc_near);
	return -ENOMEM;
}

void tc_fingerprints_uninit(void)
{
	tc_table_free(&tc_shared);
	free_percpu(tc_near);
}
