/* SPDX-License-Identifier: GPL-2.0-only */
/* The in-flight table: an entry for each leg, found by its skb's address. leg.h decides whether a hit counts. */
#ifndef TC_FLIGHT_H
#define TC_FLIGHT_H

#include "capsule_format.h"
#include "held.h"
#include "packet.h"
#include "slots.h"

enum tc_flight_state {
	TC_FLIGHT_MOVING,
	TC_FLIGHT_QUEUED,	/* a GSO skb in a qdisc: may go on as segments */
	TC_FLIGHT_UPCALL,	/* with Open vSwitch in user space: comes back in a new skb */
	TC_FLIGHT_BACKEND,	/* waiting to be passed to a guest */
	TC_FLIGHT_SENT,		/* the driver has it */
	TC_FLIGHT_LIFTED,	/* no leg yet: only a capsule, kept while its skb passes GRO */
};

union tc_capsule_copy {
	struct tc_capsule capsule;
	u8 bytes[TC_CAPSULE_MAX];
};

struct tc_flight {
	unsigned long *key;	/* of its slot in the table; the rest is the leg's, and can move */
	u64 id;
	u64 last;		/* the newest stamp's TSC */
	const unsigned char *head;
	u64 network_word;	/* the headers' first bytes, and where they are in head */
	u64 transport_word;
	u32 network;
	u32 transport;
	u32 flow;
	u32 fingerprint;
	u16 flags;		/* TC_LEG_* */
	u8 groups;
	u8 state;
	u8 count;
	u8 protocol;
	u8 pieces;		/* of a GSO skb: the traced ones that are yet to be cut from it */
	union {
		struct {
			struct tc_tally taken;	/* the backend's tally when this joined its queue */
			u64 stamps[TC_CAPSULE_STAMPS];
		};
		union tc_capsule_copy lifted;
	};
	struct tc_held_leg held[];	/* one if the recording is always on */
};

extern struct tc_slots tc_flights;

int tc_flight_init(void);
void tc_flight_uninit(void);
int tc_flight_reset(void);
/* For a recording that is always on. */
void tc_flight_settle(struct tc_flight *flight, const void *key);
tc_rare struct tc_flight *tc_flight_take_any(const void *key);
tc_rare void tc_flight_evict(struct tc_flight *flight, const struct sk_buff *skb);
void tc_flight_keep_capsule(const struct sk_buff *skb, const struct tc_packet *packet,
			    const struct tc_capsule *capsule);
const struct tc_capsule *tc_flight_claim_capsule(struct tc_flight *flight, const struct sk_buff *skb,
						 const struct tc_packet *packet, union tc_capsule_copy *copy);

static inline unsigned int tc_flight_hop(const struct tc_flight *flight)
{
	return flight->id >> 12 & 15;
}

static __always_inline struct tc_flight *tc_flight_take(const void *key)
{
	struct tc_bucket *bucket = tc_slots_bucket(&tc_flights, (unsigned long)key);
	struct tc_flight *flight;

	if (!tc_bucket_take_first(bucket, (unsigned long)key))
		return tc_rarely1(tc_flight_take_any, key);
	flight = tc_slots_found(&tc_flights, bucket, 0, false);
	flight->key = &bucket->keys[0];
	return flight;
}

/* key is the entry's skb. Expiry, or a fork on another CPU, may have given its slot to a stranger. */
static inline void tc_flight_end(const struct tc_flight *flight, const void *key)
{
	cmpxchg(flight->key, (unsigned long)key, 0);
}

/* The packet has come to the leg's last point. */
static __always_inline void tc_flight_finish(struct tc_flight *flight, const void *key)
{
	if (tc_is_always_on())
		tc_flight_settle(flight, key);
	else
		tc_flight_end(flight, key);
}

/* Always on: the leg goes on after its skb, and waits with this owner. */
static __always_inline void tc_flight_pass(struct tc_flight *flight, const void *key, const void *owner)
{
	tc_held_pass(flight->held, owner);
	tc_flight_end(flight, key);
}

/* An offset up to skb_end_offset() is safe to read a word at: the shared info follows. */
static inline void tc_flight_locate(struct tc_flight *flight, const struct sk_buff *skb,
				    const struct tc_packet *packet)
{
	u32 headroom = skb_headroom(skb), end = skb_end_offset(skb);
	/* Headers that are not in the linear part yet give a word that is merely constant. */
	u32 network = min(headroom + packet->network, end), transport = min(headroom + packet->transport, end);

	flight->network = network;
	flight->transport = transport;
	flight->head = skb->head;
	flight->network_word = *(const u64 *)(skb->head + network);
	flight->transport_word = *(const u64 *)(skb->head + transport);
}

static __always_inline bool tc_flight_unchanged(const struct tc_flight *flight, const struct sk_buff *skb)
{
	u32 network = READ_ONCE(flight->network), transport = READ_ONCE(flight->transport);

	return flight->head == skb->head && max(network, transport) <= skb_end_offset(skb) &&
	       *(const u64 *)(skb->head + network) == flight->network_word &&
	       *(const u64 *)(skb->head + transport) == flight->transport_word;
}

#endif
