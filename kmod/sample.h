/* SPDX-License-Identifier: GPL-2.0-only */
/* --sample N: which of the packets that match the filter are traced. */
#ifndef TC_SAMPLE_H
#define TC_SAMPLE_H

#include "packet.h"

bool tc_sample_range(u32 seq, u32 length);
bool tc_sample_key(u64 key);
bool tc_sample_packet(const struct sk_buff *skb, const struct tc_packet *packet, u16 *flags);

#endif
