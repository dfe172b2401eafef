// SPDX-License-Identifier: GPL-2.0-only
/*
 * The leg still begins after GRO, so the capsule waits in the in-flight table.
 *
 * Senders that rely on this node (order.h) cannot know when its recorder starts,
 * stops or dies. Nor may their capsules suddenly pass through it, behind packets
 * that it has sent on bare. So always_lift keeps the lifting on without a recorder.
 */
#include <linux/moduleparam.h>

#include "capsule.h"
#include "lift.h"
#include "napi.h"
#include "receive.h"

/* Both change under the module's lock for parameters. */
static bool always_lift, tc_lift_ready;

static noinline void tc_lift_before_gro(struct sk_buff *skb, bool frags)
{
	struct tc_packet packet tc_uninitialized;
	union tc_capsule_copy copy tc_uninitialized;
	const struct tc_capsule *capsule;
	const struct tc_device *device;

	if (!tc_packet_parse(skb, 0, skb->protocol, &packet) || !tc_capsule_possible(skb, &packet) ||
	    (packet.protocol != IPPROTO_UDP && !tc_packet_is_tunnelled(&packet)))
		return;
	capsule = tc_capsule_lift(skb, &packet, &copy, frags);
	if (!capsule)
		return;
	tc_count(lifted_early);
	device = tc_is_live() ? tc_device_find(skb->dev) : NULL;
	if (device && device->kind != TC_VIRTUAL)
		tc_flight_keep_capsule(skb, &packet, capsule);
}

static __always_inline void tc_before_gro(struct sk_buff *skb, bool frags)
{
	tc_napi_polling(skb->napi_id);
	if (unlikely(tc_packet_is_padded(skb)))
		tc_lift_before_gro(skb, frags);
}

TC_HANDLER(tc_on_gro, (void *hook, struct sk_buff *skb), (hook, skb))
{
	tc_before_gro(skb, false);
}

/* Here GRO already has a pointer to the headers, and a length that must not be more than is left. */
TC_HANDLER(tc_on_gro_frags, (void *hook, struct sk_buff *skb), (hook, skb))
{
	if (!skb)
		return;
	tc_before_gro(skb, true);
	NAPI_GRO_CB(skb)->frag0_len = min(NAPI_GRO_CB(skb)->frag0_len, skb->len);
}

struct tc_hook tc_lift_hooks[] = {
	TC_TRACEPOINT("napi_gro_receive_entry", "sk_buff", tc_on_gro, BOUNDARY),
	TC_TRACEPOINT("napi_gro_frags_entry", "sk_buff", tc_on_gro_frags, BOUNDARY),
	{}
};

static int tc_lift_keep(bool keep)
{
	return tc_hooks_keep(tc_lift_hooks, keep) ?: tc_hooks_keep(tc_ingress_hooks, keep);
}

static int tc_lift_apply(void)
{
	int err = tc_lift_keep(always_lift);

	if (err) {
		always_lift = false;
		tc_lift_keep(false);
	}
	return err;
}

static int tc_set_always_lift(const char *text, const struct kernel_param *parameter)
{
	return param_set_bool(text, parameter) ?: tc_lift_ready ? tc_lift_apply() : 0;
}

static const struct kernel_param_ops tc_always_lift_ops = { .set = tc_set_always_lift, .get = param_get_bool };
module_param_cb(always_lift, &tc_always_lift_ops, &always_lift, 0644);
MODULE_PARM_DESC(always_lift, "take capsules off incoming packets also while no recorder runs");

int tc_lift_init(void)
{
	int err;

	kernel_param_lock(THIS_MODULE);
	err = tc_lift_apply();
	tc_lift_ready = !err;
	kernel_param_unlock(THIS_MODULE);
	return err;
}

void tc_lift_uninit(void)
{
	kernel_param_lock(THIS_MODULE);
	tc_lift_ready = false;
	tc_lift_keep(false);
	kernel_param_unlock(THIS_MODULE);
}
