// SPDX-License-Identifier: GPL-2.0-only
#include "sample.h"
#include "stamp.h"
#include "stream.h"

struct tc_slots tc_streams __read_mostly;

struct tc_stream *tc_stream_add(const struct sock *sk, u32 out_flow, u32 in_flow)
{
	struct tc_stream *stream = tc_slots_get(&tc_streams, sk);
	const struct tcp_sock *tp = tcp_sk(sk);

	if (stream)
		*stream = (struct tc_stream){
			.identity = tc_identity(sk), .port = sk->sk_num, .out_flow = out_flow, .in_flow = in_flow,
			.copied = tp->write_seq, .acked = tp->snd_una, .held_until = tp->snd_nxt,
			.queued = tp->rcv_nxt, .woken = tp->rcv_nxt, .read = tp->copied_seq,
			.described = jiffies - HZ,
		};
	return stream;
}

static __always_inline bool tc_socket_wanted(u8 point, u32 seq, u32 length)
{
	return !tc_is_always_on() && tc_settings.groups & tc_point_groups[point] && (s32)length > 0 &&
	       tc_sample_range(seq, length);
}

static void tc_socket_write(u8 point, u32 flow, u32 seq, u32 length, u64 tsc, u32 thread)
{
	tc_ring_write(TC_RECORD_SOCKET, point, thread, tsc, 0, flow, (u64)length << 32 | seq);
}

void tc_socket_record(u8 point, u32 flow, u32 seq, u32 length, u64 tsc, u32 thread)
{
	if (tc_socket_wanted(point, seq, length))
		tc_socket_write(point, flow, seq, length, tsc, thread);
}

void tc_stream_advance(u8 point, u32 flow, u32 *from, u32 to, u32 thread)
{
	if (after(to, *from)) {
		/* Asked first, because the TSC is dear to read. */
		if (tc_socket_wanted(point, *from, to - *from))
			tc_socket_write(point, flow, *from, to - *from, tc_now(), thread);
		*from = to;
	}
}

void tc_socket_tuple(const struct sock *sk, struct tc_tuple *tuple)
{
	*tuple = (struct tc_tuple){
		.version = 4, .protocol = IPPROTO_TCP,
		.source_port = sk->sk_num, .destination_port = ntohs(sk->sk_dport),
		.source = { (__force u32)sk->sk_rcv_saddr }, .destination = { (__force u32)sk->sk_daddr },
	};
#if IS_ENABLED(CONFIG_IPV6)
	if (sk->sk_family == AF_INET6 && !ipv6_addr_v4mapped(&sk->sk_v6_daddr)) {
		tuple->version = 6;
		memcpy(tuple->source, &sk->sk_v6_rcv_saddr, sizeof(tuple->source));
		memcpy(tuple->destination, &sk->sk_v6_daddr, sizeof(tuple->destination));
	}
#endif
}

void tc_stream_reset(void)
{
	tc_slots_clear(&tc_streams);
}

int tc_stream_init(void)
{
	return tc_slots_init(&tc_streams, tc_sizes.streams, sizeof(struct tc_stream), 10 * HZ);
}

void tc_stream_uninit(void)
{
	tc_slots_uninit(&tc_streams);
}
