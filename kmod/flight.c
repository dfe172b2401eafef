// SPDX-License-Identifier: GPL-2.0-only
#include <linux/module.h>

#include "flight.h"
#include "ring.h"

#define TC_FLIGHT_LIFETIME	(120 * HZ)
#define TC_PARKED_LIFETIME	(10 * HZ)

struct tc_slots tc_flights __read_mostly;
EXPORT_SYMBOL_GPL(tc_flights);

tc_rare struct tc_flight *tc_flight_take_any(const void *key)
{
	struct tc_slot slot;
	struct tc_flight *flight = tc_slots_take(&tc_flights, (unsigned long)key, &slot);

	if (!flight)
		return NULL;
	if (slot.old && !slot.expired)
		tc_count(displaced);
	else if (slot.old && slot.old != TC_WEAK_KEY(slot.old) && flight->state != TC_FLIGHT_LIFTED)
		tc_count(expired);
	flight->key = slot.key;
	return flight;
}

static __always_inline void tc_capsule_copy(union tc_capsule_copy *copy, const struct tc_capsule *capsule)
{
	unsigned long i, count = min_t(unsigned long, READ_ONCE(capsule->count), TC_CAPSULE_STAMPS);

	copy->capsule = *capsule;
	for (i = 0; i < count; i++)
		*(u64 *)(copy->bytes + tc_capsule_size(i)) = capsule->stamps[i];
}

/* The slab hands out the same few addresses again and again, so a parked leg must not stay at its own. */
static void tc_flight_park(const struct tc_flight *flight)
{
	struct tc_flight *parked = tc_flight_take((void *)TC_WEAK_KEY(flight->id));
	const size_t leg = offsetof(struct tc_flight, id);

	if (!parked) {
		tc_count(displaced);
		return;
	}
	memmove((void *)parked + leg, (const void *)flight + leg, tc_flights.value_size - leg);
	tc_slots_shorten(&tc_flights, parked->key, TC_PARKED_LIFETIME);
}

/* The entry's skb is gone. If its packet may come back in another, the leg stays a while for the fork. */
tc_rare void tc_flight_evict(struct tc_flight *flight, const struct sk_buff *skb)
{
	if (flight->state == TC_FLIGHT_QUEUED || flight->state == TC_FLIGHT_UPCALL)
		tc_flight_park(flight);
	tc_flight_end(flight, skb);
}

/* With no head and no protocol, the entry matches no skb, so any hook but the one that claims it evicts it. */
__always_inline void tc_flight_keep_capsule(const struct sk_buff *skb, const struct tc_packet *packet,
					    const struct tc_capsule *capsule)
{
	struct tc_flight *flight = tc_slots_find(&tc_flights, skb);

	if (unlikely(flight))
		tc_rarely2(tc_flight_evict, flight, skb);
	/* With no slot, the packet goes on by key. */
	flight = tc_flight_take(skb);
	if (!flight)
		return;
	flight->state = TC_FLIGHT_LIFTED;
	flight->id = 0;
	flight->head = NULL;
	flight->protocol = 0;
	flight->network_word = tc_packet_mark(skb, packet);
	tc_capsule_copy(&flight->lifted, capsule);
	/* GRO frees what it merges, with no hook firing. */
	tc_slots_shorten(&tc_flights, flight->key, TC_PARKED_LIFETIME);
}

/* Ends an entry that an skb entering this kernel has. packet is NULL if it cannot be traced. */
__always_inline const struct tc_capsule *tc_flight_claim_capsule(struct tc_flight *flight,
								 const struct sk_buff *skb,
								 const struct tc_packet *packet,
								 union tc_capsule_copy *copy)
{
	/* The datagrams of a merged skb all go by key. */
	if (flight->state != TC_FLIGHT_LIFTED || !packet || skb_is_gso(skb) ||
	    flight->network_word != tc_packet_mark(skb, packet)) {
		tc_rarely2(tc_flight_evict, flight, skb);
		return NULL;
	}
	tc_capsule_copy(copy, &flight->lifted.capsule);
	tc_flight_end(flight, skb);
	return &copy->capsule;
}

noinline void tc_flight_settle(struct tc_flight *flight, const void *key)
{
	tc_held_settle(flight->held);
	tc_flight_end(flight, key);
}
EXPORT_SYMBOL_GPL(tc_flight_settle);

static size_t tc_flight_size(void)
{
	return L1_CACHE_ALIGN(sizeof(struct tc_flight) + tc_is_always_on() * sizeof(struct tc_held_leg));
}

/* No hook that uses the table is attached. On failure it stays as it was. */
int tc_flight_reset(void)
{
	struct tc_slots resized;

	if (tc_flights.value_size != tc_flight_size()) {
		if (tc_slots_init(&resized, tc_sizes.flights, tc_flight_size(), TC_FLIGHT_LIFETIME))
			return -ENOMEM;
		tc_slots_uninit(&tc_flights);
		tc_flights = resized;
	}
	tc_slots_clear(&tc_flights);
	return 0;
}

int tc_flight_init(void)
{
	return tc_slots_init(&tc_flights, tc_sizes.flights, tc_flight_size(), TC_FLIGHT_LIFETIME);
}

void tc_flight_uninit(void)
{
	tc_slots_uninit(&tc_flights);
}
