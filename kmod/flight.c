// SPDX-License-Identifier: GPL-2.0-only
#include <linux/module.h>
#include <linux/random.h>
#include <linux/vmalloc.h>

#include "filter.h"
#include "flight.h"
#include "names.h"

#define TC_FLIGHTS		32768
#define TC_FLIGHT_LIFETIME	(120 * HZ)
#define TC_PARKED_LIFETIME	(10 * HZ)
#define TC_PARKED		1UL
#define TC_PRINTS		65536
#define TC_JOURNEY_BATCH	1024
#define TC_SERIAL_MASK		0xfff

struct tc_slots tc_flights __read_mostly;
EXPORT_SYMBOL_GPL(tc_flights);

/* print << 32 | the low bits of the leg's journey id << 16 | its index. The newest wins a place. */
static u64 *tc_prints;

/* Nodes start at random places in 2^48, and CPUs take ids from there in batches. */
static atomic64_t tc_next_batch;
static DEFINE_PER_CPU(u64, tc_next_journey);
static DEFINE_PER_CPU(u32, tc_next_serial);

static __always_inline u64 __tc_new_journey(void)
{
	u64 journey = __this_cpu_read(tc_next_journey);

	if (unlikely(journey % TC_JOURNEY_BATCH == 0))
		journey = atomic64_add_return(TC_JOURNEY_BATCH, &tc_next_batch);
	__this_cpu_write(tc_next_journey, journey + 1);
	return journey;
}

static u32 tc_new_serial(void)
{
	return this_cpu_inc_return(tc_next_serial) & TC_SERIAL_MASK;
}

static void tc_print_add(const struct tc_flight *flight, u32 print)
{
	WRITE_ONCE(tc_prints[print % TC_PRINTS],
		   (u64)print << 32 | (flight->id & 0xffff0000) | flight->index);
}

static struct tc_flight *tc_print_find(u32 print)
{
	u64 entry = READ_ONCE(tc_prints[print % TC_PRINTS]);
	unsigned int index = (u16)entry % TC_FLIGHTS;
	struct tc_flight *flight = tc_slots_value(&tc_flights, index);

	if (entry >> 32 != print || !READ_ONCE(*tc_slots_key(&tc_flights, index)) ||
	    (flight->id ^ entry) & 0xffff0000)
		return NULL;
	return flight;
}

static tc_rare struct tc_flight *tc_flight_take_any(const struct sk_buff *skb)
{
	unsigned long expired;
	int index = tc_slots_take(&tc_flights, (unsigned long)skb, &expired);
	struct tc_flight *flight;

	if (unlikely(index < 0)) {
		tc_count(table_full);
		return NULL;
	}
	if (unlikely(expired > TC_PARKED))
		tc_count(expired);
	flight = tc_slots_value(&tc_flights, index);
	flight->index = index;
	return flight;
}

static __always_inline struct tc_flight *tc_flight_take(const struct sk_buff *skb)
{
	struct tc_bucket *bucket = tc_slots_bucket(&tc_flights, (unsigned long)skb);
	struct tc_flight *flight;

	if (!tc_bucket_take_first(bucket, (unsigned long)skb))
		return tc_rarely1(tc_flight_take_any, skb);
	flight = tc_slots_found(&tc_flights, bucket, 0, false);
	flight->index = bucket->first;
	return flight;
}

static __always_inline void tc_flight_track(struct tc_flight *flight, const struct sk_buff *skb,
					    const struct tc_packet *packet)
{
	u32 headroom = skb_headroom(skb), end = skb_end_offset(skb);

	/* Headers that are not in the linear part yet give a word that is merely constant. */
	flight->network = min(headroom + packet->network, end);
	flight->transport = min(headroom + packet->transport, end);
	flight->flow = packet->flow;
	tc_flight_locate(flight, skb);
}

static noinline void tc_flight_log_parts(const struct tc_flight *flight, const struct sk_buff *skb,
					 const struct tc_packet *packet, u64 now)
{
	unsigned int part, parts = tc_packet_parts(skb, packet);

	for (part = 1; part < parts; part++) {
		u64 key = tc_packet_part_key(skb, packet, part);

		if (!tc_sample_key(key))
			continue;
		tc_print_add(flight, key);
		tc_ring_write(TC_RECORD_PART, packet->protocol, flight->id, now, part, packet->flow, key);
	}
}

static __always_inline void tc_expect_splits(void)
{
	if (!READ_ONCE(tc_session.seen_split))
		WRITE_ONCE(tc_session.seen_split, true);
}

static __always_inline void __tc_flight_open(struct tc_flight *flight, const struct sk_buff *skb,
					     const struct tc_packet *packet, u16 flags, u64 now)
{
	if (unlikely(skb_is_gso(skb))) {
		flags |= TC_LEG_GSO;
		tc_expect_splits();
	}
	if (unlikely(packet->fragment)) {
		flags |= TC_LEG_FRAGMENT;
		tc_expect_splits();
	}
	if (unlikely(packet->echo_reply))
		flags |= TC_LEG_ECHO_REPLY;
	flight->flags = flags;
	flight->state = TC_FLIGHT_MOVING;
	flight->print = packet->print;
	flight->protocol = packet->protocol;
	tc_flight_track(flight, skb, packet);
	tc_name_flow(packet);
	__tc_ring_write(TC_RECORD_BEGIN, packet->protocol, flight->id, now, flags, packet->flow, packet->key);
	if (unlikely(flags & TC_LEG_GSO && packet->protocol == IPPROTO_UDP))
		tc_flight_log_parts(flight, skb, packet, now);
}

static __always_inline void __tc_flight_inherit(struct tc_flight *flight, const struct tc_capsule *capsule)
{
	unsigned long i, count = min_t(unsigned long, capsule->count, TC_CAPSULE_STAMPS);

	for (i = 0; i < count; i++) {
		u64 stamp = capsule->stamps[i];

		flight->stamps[i] = stamp;
		__tc_ring_write(TC_RECORD_CARRIED, stamp >> 52, flight->id, stamp & TC_STAMP_TSC_MASK,
				stamp >> 60, 0, 0);
	}
	flight->count = count;
}

/* The skb has no entry. A capsule has been checked, and no one else can write to it. */
__always_inline struct tc_flight *__tc_flight_begin(const struct sk_buff *skb,
						    const struct tc_packet *packet, u16 flags,
						    const struct tc_capsule *capsule, u64 now)
{
	struct tc_flight *flight;

	if (unlikely(tc_session.limited) && atomic64_dec_if_positive(&tc_session.budget) < 0)
		return NULL;
	flight = tc_flight_take(skb);
	if (!flight)
		return NULL;
	tc_count(legs);
	flight->groups = tc_session.groups;
	flight->count = 0;
	flight->last = 0;
	if (capsule) {
		flight->id = tc_capsule_journey(capsule) << 16 | (capsule->hop + 1) << 12 | tc_new_serial();
		flags |= TC_LEG_CAPSULE | (capsule->flags & TC_CAPSULE_FULL ? TC_LEG_FULL : 0);
	} else {
		flight->id = __tc_new_journey() << 16 | tc_new_serial();
	}
	__tc_flight_open(flight, skb, packet, flags, now);
	if (!(flags & TC_LEG_COVER) || packet->protocol == IPPROTO_TCP)
		tc_print_add(flight, packet->print);
	if (capsule)
		__tc_flight_inherit(flight, capsule);
	return flight;
}

/* A reply may repeat its request's payload, and no NAT reverses a flow. */
static bool tc_is_echo_of(const struct tc_flight *flight, const struct tc_packet *packet)
{
	return packet->flow != flight->flow && tc_tuple_reverse_flow(&packet->tuple) == flight->flow;
}

/* The skb has no entry. Another CPU may be using the parent's: at worst we copy a torn stamp. */
struct tc_flight *tc_flight_fork(const struct sk_buff *skb, const struct tc_packet *packet, u64 now)
{
	struct tc_flight *parent = tc_print_find(packet->print), *flight;
	unsigned long interrupts;
	bool upcall;
	u16 flags;
	u64 id;

	if (!parent || parent->protocol != packet->protocol || parent->state > TC_FLIGHT_UPCALL ||
	    tc_is_echo_of(parent, packet))
		return NULL;
	flight = tc_flight_take(skb);
	if (!flight)
		return NULL;
	tc_count(forks);
	id = parent->id;
	flags = parent->flags;
	upcall = parent->state == TC_FLIGHT_UPCALL;
	flight->id = (id & ~(u64)TC_SERIAL_MASK) | tc_new_serial();
	if (flight->id == id)
		flight->id ^= 0x800;
	flight->groups = parent->groups;
	flight->last = parent->last;
	flight->count = min_t(u8, parent->count, TC_CAPSULE_STAMPS);
	memmove(flight->stamps, parent->stamps, sizeof(flight->stamps));

	/* The parent is gone once its last segment is out, it is reassembled, or it is back. */
	if (parent != flight && (flags & TC_LEG_GSO ? packet->protocol == IPPROTO_TCP && !skb_is_gso(skb) :
						      upcall || flags & TC_LEG_FRAGMENT)) {
		tc_flight_end(parent);
		tc_print_add(flight, packet->print);
	}
	flags &= ~(TC_LEG_GSO | TC_LEG_FRAGMENT | (packet->protocol == IPPROTO_TCP ? 0 : TC_LEG_COVER));
	local_irq_save(interrupts);
	__tc_flight_open(flight, skb, packet, flags | TC_LEG_FORK, now);
	local_irq_restore(interrupts);
	if (upcall)
		flight->state = TC_FLIGHT_UPCALL;
	tc_ring_write(TC_RECORD_FORK, 0, flight->id, now, 0, 0, id);
	return flight;
}

tc_rare struct tc_flight *tc_flight_find_forked(const struct sk_buff *skb)
{
	struct tc_packet packet;

	return tc_packet_recover(skb, &packet) ? tc_flight_fork(skb, &packet, tc_now()) : NULL;
}

/*
 * The entry's skb is gone. If its packet may come back in another skb, the
 * entry stays a while under a key that is no address, for the fork to find.
 */
tc_rare void tc_flight_evict(struct tc_flight *flight)
{
	if (flight->state != TC_FLIGHT_QUEUED && flight->state != TC_FLIGHT_UPCALL) {
		tc_flight_end(flight);
		return;
	}
	WRITE_ONCE(tc_flights.buckets[flight->index / TC_WAYS].used[flight->index % TC_WAYS],
		   jiffies - TC_FLIGHT_LIFETIME + TC_PARKED_LIFETIME);
	WRITE_ONCE(*tc_slots_key(&tc_flights, flight->index), TC_PARKED);
}

/* Returns the entry if the packet, which may be NULL, is the one that it follows. */
struct tc_flight *tc_flight_confirm(struct tc_flight *flight, const struct sk_buff *skb,
				    const struct tc_packet *packet)
{
	if (!packet || packet->print != flight->print || packet->protocol != flight->protocol ||
	    tc_is_echo_of(flight, packet)) {
		tc_flight_evict(flight);
		return NULL;
	}
	if (unlikely(packet->flow != flight->flow)) {
		tc_name_flow(packet);
		tc_ring_write(TC_RECORD_REWRITE, packet->protocol, flight->id, tc_now(), 0, packet->flow,
			      packet->key);
	}
	tc_flight_track(flight, skb, packet);
	return flight;
}

tc_rare struct tc_flight *tc_flight_recheck(struct tc_flight *flight, const struct sk_buff *skb)
{
	struct tc_packet packet;

	return tc_flight_confirm(flight, skb, tc_packet_recover(skb, &packet) ? &packet : NULL);
}
EXPORT_SYMBOL_GPL(tc_flight_recheck);

noinline void tc_flight_stamp(struct tc_flight *flight, u8 point, u64 tsc, u32 thread, u32 count, u64 place)
{
	unsigned long flags;

	local_irq_save(flags);
	__tc_flight_stamp(flight, point, tsc, thread, count, place);
	local_irq_restore(flags);
}
EXPORT_SYMBOL_GPL(tc_flight_stamp);

/* For a leg whose entry has ended. */
void tc_leg_stamp(u64 id, u8 point, u64 tsc, u32 thread, u32 count)
{
	tc_ring_write(TC_RECORD_STAMP, point, id, tsc, min_t(u32, count, U16_MAX), thread, 0);
}
EXPORT_SYMBOL_GPL(tc_leg_stamp);

void tc_flight_reset(void)
{
	int cpu;

	tc_slots_clear(&tc_flights);
	atomic64_set(&tc_next_batch, round_down(get_random_u64(), TC_JOURNEY_BATCH));
	for_each_possible_cpu(cpu) {
		per_cpu(tc_next_journey, cpu) = 0;
		per_cpu(tc_next_serial, cpu) = hash_32(cpu, 12);
	}
}

int tc_flight_init(void)
{
	int err;

	tc_prints = vzalloc(TC_PRINTS * sizeof(*tc_prints));
	if (!tc_prints)
		return -ENOMEM;
	err = tc_slots_init(&tc_flights, TC_FLIGHTS, sizeof(struct tc_flight), TC_FLIGHT_LIFETIME);
	if (err)
		vfree(tc_prints);
	return err;
}

void tc_flight_uninit(void)
{
	tc_slots_uninit(&tc_flights);
	vfree(tc_prints);
}
