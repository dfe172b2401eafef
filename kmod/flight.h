/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The in-flight table: an entry for each leg, found by its skb's address.
 *
 * The problem: an skb can be freed with no hook firing and its address used
 * again, and a packet can move to a new skb. The choice: a hit counts only if
 * the headers still are those we saw, or at least give the same fingerprint;
 * and a new skb finds the leg that it came from by that fingerprint and its
 * flow, and forks from it. Where it can be wrong: two datagrams of one flow with
 * the same key have one fingerprint. A send or an edge device always begins a
 * new leg, and an echo is told by its reversed flow, so they can be confused
 * only at a fork.
 *
 * A function whose name begins with __ needs interrupts off.
 */
#ifndef TC_FLIGHT_H
#define TC_FLIGHT_H

#include "capsule_format.h"
#include "packet.h"
#include "ring.h"
#include "session.h"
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
	unsigned long *key;	/* of its place in the table; the rest is the leg's, and can move */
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
};

extern struct tc_slots tc_flights;

#define TC_POINT_GROUP(number, symbol, name, group, ...) \
	[number] = TC_GROUP_##group,
static const u8 tc_point_groups[256] = {
	TC_POINTS(TC_POINT_GROUP)
	[TC_POINT_PROBE ... 255] = TC_GROUP_PROBE,
};

int tc_flight_init(void);
void tc_flight_uninit(void);
void tc_flight_reset(void);
struct tc_flight *__tc_flight_begin(const struct sk_buff *skb, const struct tc_packet *packet, u16 flags,
				    const struct tc_capsule *capsule, u64 now);
struct tc_flight *tc_flight_fork(const struct sk_buff *skb, const struct tc_packet *packet, u64 now);
tc_rare struct tc_flight *tc_flight_find_forked(const struct sk_buff *skb);
struct tc_flight *tc_flight_confirm(struct tc_flight *flight, const struct sk_buff *skb,
				    const struct tc_packet *packet);
tc_rare struct tc_flight *tc_flight_recheck(struct tc_flight *flight, const struct sk_buff *skb);
tc_rare void tc_flight_evict(struct tc_flight *flight, const struct sk_buff *skb);
void tc_flight_keep_capsule(const struct sk_buff *skb, const struct tc_packet *packet,
			    const struct tc_capsule *capsule);
const struct tc_capsule *tc_flight_claim_capsule(struct tc_flight *flight, const struct sk_buff *skb,
						 const struct tc_packet *packet, union tc_capsule_copy *copy);
void tc_flight_stamp(struct tc_flight *flight, u8 point, u64 tsc, u32 thread, u32 count, u64 detail);
void tc_leg_stamp(u64 id, u8 point, u64 tsc, u32 thread, u32 count);

static inline u32 tc_thread(void)
{
	return in_task() ? current->pid : 0;
}

static inline unsigned int tc_flight_hop(const struct tc_flight *flight)
{
	return flight->id >> 12 & 15;
}

/* key is the entry's skb. Expiry, or a fork on another CPU, may have given its place to a stranger. */
static inline void tc_flight_end(const struct tc_flight *flight, const void *key)
{
	cmpxchg(flight->key, (unsigned long)key, 0);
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

/* The leg of a live skb, or NULL. For an untraced skb this is one hash and two compares. */
static __always_inline struct tc_flight *tc_flight_find(const struct sk_buff *skb)
{
	struct tc_flight *flight = tc_slots_find(&tc_flights, skb);

	if (!flight || likely(tc_flight_unchanged(flight, skb)))
		return flight;
	return tc_rarely2(tc_flight_recheck, flight, skb);
}

static inline void tc_flight_stamp_now(struct tc_flight *flight, u8 point)
{
	tc_flight_stamp(flight, point, tc_now(), tc_thread(), 0, 0);
}

/* A stamp's c: the device, and the bytes that were ahead of the packet there. */
static inline u64 tc_stamp_detail(const struct net_device *dev, u32 bytes)
{
	return (u64)bytes << 32 | (u32)dev->ifindex;
}

static __always_inline void tc_check_trigger(u64 from, u64 to)
{
	if (unlikely((s64)(to - from) > (s64)tc_session.trigger) && from)
		tc_rarely0(tc_ring_trigger);
}

static __always_inline bool tc_flight_wants(const struct tc_flight *flight, u8 point)
{
	if (__builtin_constant_p(point) && tc_point_groups[point] == TC_GROUP_BOUNDARY)
		return true;
	return flight->groups & tc_point_groups[point];
}

/*
 * Stamps go to the ring at once, so a packet that vanishes shows where it was
 * last seen. This is for one that no capsule can come after.
 */
static __always_inline void __tc_flight_log(struct tc_flight *flight, u8 point, u64 tsc, u32 thread,
					    u32 count, u64 detail)
{
	u64 last = flight->last;

	if (!tc_flight_wants(flight, point))
		return;
	flight->last = tsc;
	__tc_ring_write(TC_RECORD_STAMP, point, flight->id, tsc, min_t(u32, count, U16_MAX), thread, detail);
	tc_check_trigger(last, tsc);
}

static __always_inline void __tc_flight_stamp(struct tc_flight *flight, u8 point, u64 tsc, u32 thread,
					      u32 count, u64 detail)
{
	unsigned int slot = READ_ONCE(flight->count);

	if (!tc_flight_wants(flight, point))
		return;
	/* When the capsule's room is used up, its last place keeps the newest stamp. */
	slot = min(slot, TC_CAPSULE_STAMPS - 1);
	flight->stamps[slot] = tc_stamp_pack(tc_flight_hop(flight), point, tsc);
	flight->count = slot + 1;
	__tc_flight_log(flight, point, tsc, thread, count, detail);
}

static __always_inline void tc_flight_log(struct tc_flight *flight, u8 point, u64 tsc, u32 thread,
					  u32 count, u64 detail)
{
	unsigned long flags;

	local_irq_save(flags);
	__tc_flight_log(flight, point, tsc, thread, count, detail);
	local_irq_restore(flags);
}

/* A backend passes a traced skb to its guest. Call this before adding it to the tally. */
static __always_inline void tc_flight_taken(struct tc_device *device, const struct sk_buff *skb,
					    struct tc_flight *flight, u8 point, u64 tsc)
{
	const struct tc_tally *taken = tc_device_taken(device, skb);

	tc_flight_log(flight, point, tsc, tc_thread(), taken->packets - flight->taken.packets,
		      tc_stamp_detail(device->dev, taken->bytes - flight->taken.bytes));
	tc_flight_end(flight, skb);
}

#endif
