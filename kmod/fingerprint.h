/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * How a new skb finds the leg that it came from.
 *
 * A clone is met on the CPU that last saw its original, so most legs are noted
 * only in that CPU's own table. Segments, reassembled datagrams and packets back
 * from Open vSwitch can come later and anywhere; only their parents go into the
 * table that all CPUs share. Nothing is ever taken out of either: an entry
 * counts for as long as its leg is in the in-flight table.
 */
#ifndef TC_FINGERPRINT_H
#define TC_FINGERPRINT_H

#include "flight.h"

/* Each is not 0 while a traced skb of its kind may turn up in segments, or reassembled. */
union tc_splits {
	struct {
		u32 tcp;
		u32 datagrams;
	};
	u64 any;
};

extern union tc_splits tc_splits;

static __always_inline bool tc_splits_expected(void)
{
	return READ_ONCE(tc_splits.any);
}

int tc_fingerprints_init(void);
void tc_fingerprints_uninit(void);
void tc_fingerprints_start(void);
void tc_fingerprints_stop(void);
/* A leg has begun on this CPU, or has come to it. */
void tc_fingerprints_note(struct tc_flight *flight);
void tc_fingerprints_follow(struct tc_flight *flight);
void tc_fingerprints_share(struct tc_flight *flight, u32 fingerprint, u32 flow);
void tc_expect_splits(u8 protocol);
/* Also gives the key under which the parent was found. */
struct tc_flight *tc_fingerprints_parent(const struct sk_buff *skb, const struct tc_packet *packet,
					 const void **key);

#endif
