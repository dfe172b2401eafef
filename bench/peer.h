/* SPDX-License-Identifier: (GPL-2.0-only OR MIT) */
/* What the peer's programs share with their reader: a mapped array for a ring, which is the cheapest kind. */
#ifndef PEER_H
#define PEER_H

#include <linux/types.h>

#define PEER_SLOTS (1 << 17)

enum peer_point {
	SEND, QUEUE, TRANSMIT, RECEIVE, ENQUEUE, READ, DEQUEUE, SIGNAL, RUN, SWITCH, WAKING,
	/* These come before it is known whether a packet of ours follows. */
	INTERRUPT, KICK, WORKER,
	PEER_POINTS
};

struct peer_record {
	__u64 time, id;
	__u32 point, a, b, c;
};

struct peer_state {
	__u64 head;
	__u64 followed, followed_id;	/* the one skb, once its headers have been read on this node */
	__u64 held[PEER_POINTS - INTERRUPT];
	__u64 awaited;			/* the next point of a packet on its way to the guest */
	struct peer_record slots[PEER_SLOTS];
};

#endif
