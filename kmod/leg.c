// SPDX-License-Identifier: GPL-2.0-only
#include <linux/module.h>
#include <linux/random.h>

#include "fingerprint.h"
#include "leg.h"
#include "names.h"
#include "ring.h"
#include "sample.h"
#include "settings.h"

#define TC_JOURNEY_BATCH	1024
#define TC_SERIAL_MASK		0xfff

/* Nodes start at random numbers below 2^48, and CPUs take ids from there in batches. */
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

/* Lets whatever is made from this GSO skb or fragment find its leg. With a time, records its datagrams. */
static noinline void tc_leg_expect_pieces(struct tc_flight *flight, const struct sk_buff *skb,
					  const struct tc_packet *packet, u64 now)
{
	unsigned int part, parts = tc_packet_parts(skb, packet);

	tc_expect_splits(packet->protocol);
	tc_fingerprints_share(flight, packet->fingerprint, packet->flow);
	if (packet->fragment)
		tc_fingerprints_share(flight, packet->fingerprint, 0);
	flight->pieces = parts == 1 || tc_sample_key(packet->key);
	for (part = 1; part < parts; part++) {
		u64 key = tc_packet_part_key(skb, packet, part);

		if (!tc_sample_key(key))
			continue;
		flight->pieces++;
		tc_fingerprints_share(flight, key, packet->flow);
		if (now && !tc_is_always_on())
			tc_ring_write(TC_RECORD_PART, packet->protocol, flight->id, now, part, packet->flow, key);
	}
}

static __always_inline void __tc_leg_open(struct tc_flight *flight, const struct sk_buff *skb,
					  const struct tc_packet *packet, u16 flags, u64 now)
{
	if (unlikely(skb_is_gso(skb)))
		flags |= TC_LEG_GSO;
	if (unlikely(packet->fragment))
		flags |= TC_LEG_FRAGMENT;
	flags |= packet->kind;
	flight->flags = flags;
	flight->state = TC_FLIGHT_MOVING;
	flight->fingerprint = packet->fingerprint;
	flight->protocol = packet->protocol;
	flight->flow = packet->flow;
	tc_flight_locate(flight, skb, packet);
	if (tc_is_always_on()) {
		tc_held_open(flight->held, flight->id, packet, flags & ~TC_LEG_FORK, now);
	} else {
		tc_name_flow(packet);
		__tc_ring_write(TC_RECORD_BEGIN, packet->protocol, flight->id, now, flags, packet->flow, packet->key);
	}
	if (unlikely(flags & (TC_LEG_GSO | TC_LEG_FRAGMENT)))
		tc_leg_expect_pieces(flight, skb, packet, now);
}

static __always_inline void __tc_leg_inherit(struct tc_flight *flight, const struct tc_capsule *capsule)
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
__always_inline struct tc_flight *__tc_leg_begin(const struct sk_buff *skb,
						 const struct tc_packet *packet, u16 flags,
						 const struct tc_capsule *capsule, u64 now)
{
	struct tc_flight *flight;

	if (unlikely(tc_settings.limited) && atomic64_dec_if_positive(&tc_settings.budget) < 0)
		return NULL;
	flight = tc_flight_take(skb);
	if (unlikely(!flight)) {
		tc_count(table_full);
		return NULL;
	}
	tc_count(legs);
	flight->groups = tc_settings.groups;
	flight->count = 0;
	flight->last = 0;
	if (tc_is_always_on()) {
		tc_held_empty(flight->held);
		capsule = NULL;
	}
	if (capsule) {
		flight->id = tc_capsule_journey(capsule) << 16 | (capsule->hop + 1) << 12 | tc_new_serial();
		flags |= TC_LEG_CAPSULE | (capsule->flags & TC_CAPSULE_FULL ? TC_LEG_FULL : 0);
	} else {
		flight->id = __tc_new_journey() << 16 | tc_new_serial();
	}
	__tc_leg_open(flight, skb, packet, flags, now);
	tc_fingerprints_note(flight);
	if (capsule)
		__tc_leg_inherit(flight, capsule);
	return flight;
}

/* A reply may repeat its request's payload, and no NAT reverses a flow. */
static bool tc_is_echo_of(const struct tc_flight *flight, const struct tc_packet *packet)
{
	return packet->flow != flight->flow && tc_tuple_reverse_flow(packet->tuple) == flight->flow;
}

/* Whether the skb was cut from a GSO skb with these flags, and is no copy of all of it. */
static bool tc_is_piece(const struct sk_buff *skb, u16 flags)
{
	return flags & TC_LEG_GSO && (!skb_is_gso(skb) || tc_is_partly_cut(skb));
}

/* The parent is gone once its last piece is out, it is reassembled, or it is back from user space. */
static bool tc_fork_ends_parent(struct tc_flight *parent, const struct tc_flight *flight,
				const struct sk_buff *skb)
{
	if (!(parent->flags & TC_LEG_GSO))
		return parent->state == TC_FLIGHT_UPCALL || parent->flags & TC_LEG_FRAGMENT;
	if (!tc_is_piece(skb, parent->flags))
		return false;
	parent->pieces -= min_t(u8, parent->pieces, skb_is_gso(skb) ? flight->pieces : 1);
	return !parent->pieces;
}

/* The skb has no entry. Another CPU may be using the parent's: at worst we copy a torn stamp. */
struct tc_flight *tc_leg_fork(const struct sk_buff *skb, const struct tc_packet *packet, u64 now)
{
	const void *parent_key;
	struct tc_flight *parent = tc_fingerprints_parent(skb, packet, &parent_key), *flight;
	unsigned long interrupts;
	bool upcall;
	u16 flags;
	u64 id;

	tc_count(searches);
	if (!parent || tc_is_echo_of(parent, packet))
		return NULL;
	id = parent->id;
	flags = parent->flags;
	upcall = parent->state == TC_FLIGHT_UPCALL;
	if (packet->protocol != IPPROTO_TCP && flags & TC_LEG_COVER && !skb_is_gso(skb)) {
		/* A cover is there for its further datagrams, and not for its first. */
		if (!tc_sample_key(packet->key))
			return NULL;
		flags &= ~TC_LEG_COVER;
	}
	/* This may be the parent's own slot, if that was parked in a full table. */
	flight = tc_flight_take(skb);
	if (!flight) {
		tc_count(table_full);
		return NULL;
	}
	tc_count(forks);
	flight->id = (id & ~(u64)TC_SERIAL_MASK) | tc_new_serial();
	if (flight->id == id)
		flight->id ^= 0x800;
	flight->groups = parent->groups;
	flight->last = parent->last;
	flight->count = min_t(u8, parent->count, TC_CAPSULE_STAMPS);
	memmove(flight->stamps, parent->stamps, sizeof(flight->stamps));
	if (tc_is_always_on())
		memmove(flight->held, parent->held, sizeof(*flight->held));
	local_irq_save(interrupts);
	__tc_leg_open(flight, skb, packet, (flags & ~(TC_LEG_GSO | TC_LEG_FRAGMENT)) | TC_LEG_FORK, now);
	local_irq_restore(interrupts);
	if (parent != flight && tc_fork_ends_parent(parent, flight, skb))
		tc_flight_end(parent, parent_key);
	tc_fingerprints_follow(flight);
	if (upcall)
		flight->state = TC_FLIGHT_UPCALL;
	if (!tc_is_always_on())
		tc_ring_write(TC_RECORD_FORK, 0, flight->id, now, 0, 0, id);
	return flight;
}

tc_rare struct tc_flight *tc_leg_find_forked(const struct sk_buff *skb)
{
	struct tc_packet packet;

	return tc_packet_recover(skb, &packet) ? tc_leg_fork(skb, &packet, tc_now()) : NULL;
}

static noinline void tc_leg_rewrite(struct tc_flight *flight, const struct tc_packet *packet)
{
	flight->flow = packet->flow;
	if (!tc_is_always_on()) {
		tc_name_flow(packet);
		tc_ring_write(TC_RECORD_REWRITE, packet->protocol, flight->id, tc_now(), 0, packet->flow, packet->key);
	}
	if (flight->flags & (TC_LEG_GSO | TC_LEG_FRAGMENT) && !READ_ONCE(tc_settings.splits_rewritten))
		WRITE_ONCE(tc_settings.splits_rewritten, true);
}

/* Returns the entry if the packet, which may be NULL, is the one that it follows. */
struct tc_flight *tc_leg_confirm(struct tc_flight *flight, const struct sk_buff *skb,
				 const struct tc_packet *packet)
{
	bool rewritten;

	if (!packet || packet->fingerprint != flight->fingerprint || packet->protocol != flight->protocol ||
	    tc_is_echo_of(flight, packet)) {
		tc_flight_evict(flight, skb);
		return NULL;
	}
	rewritten = packet->flow != flight->flow;
	if (unlikely(rewritten))
		tc_leg_rewrite(flight, packet);
	/* A clone of it may have taken its fingerprints over. */
	if (unlikely(flight->flags & (TC_LEG_GSO | TC_LEG_FRAGMENT)) && (rewritten || skb_cloned(skb)))
		tc_leg_expect_pieces(flight, skb, packet, 0);
	tc_flight_locate(flight, skb, packet);
	tc_fingerprints_follow(flight);
	return flight;
}

tc_rare struct tc_flight *tc_leg_recheck(struct tc_flight *flight, const struct sk_buff *skb)
{
	struct tc_packet packet;

	return tc_leg_confirm(flight, skb, tc_packet_recover(skb, &packet) ? &packet : NULL);
}
EXPORT_SYMBOL_GPL(tc_leg_recheck);

void tc_leg_reset(void)
{
	int cpu;

	atomic64_set(&tc_next_batch, round_down(get_random_u64(), TC_JOURNEY_BATCH));
	for_each_possible_cpu(cpu) {
		per_cpu(tc_next_journey, cpu) = 0;
		per_cpu(tc_next_serial, cpu) = hash_32(cpu, 12);
	}
}
