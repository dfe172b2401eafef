// SPDX-License-Identifier: GPL-2.0-only
#include <linux/module.h>

#include "napi.h"

struct tc_table tc_napis __read_mostly;
EXPORT_SYMBOL_GPL(tc_napis);

DEFINE_PER_CPU(unsigned int, tc_polled_napi);
EXPORT_PER_CPU_SYMBOL_GPL(tc_polled_napi);

int tc_napi_init(void)
{
	return tc_table_alloc(&tc_napis, tc_sizes.threads * sizeof(struct tc_napi)) ? 0 : -ENOMEM;
}

void tc_napi_uninit(void)
{
	tc_table_free(&tc_napis);
}

void tc_napi_reset(void)
{
	memset(tc_napis.start, 0, tc_sizes.threads * sizeof(struct tc_napi));
}

struct tc_napi *tc_napi_of(unsigned int id)
{
	struct tc_napi *state = tc_napi_slot(id);

	if (!id)
		return NULL;
	if (unlikely(state->id != id))
		*state = (struct tc_napi){ .id = id };
	return state;
}
EXPORT_SYMBOL_GPL(tc_napi_of);

/* Every NAPI driver's interrupt handler comes here, so no driver needs a hook of its own. */
void tc_napi_scheduled(const struct napi_struct *napi)
{
	struct tc_napi *state = tc_napi_slot(napi->napi_id);

	if (!napi->napi_id)
		return;
	state->id = napi->napi_id;
	state->interrupt = hardirq_count() ? tc_now() : 0;
	state->poll = 0;
	state->run = (struct tc_tally){};
}
EXPORT_SYMBOL_GPL(tc_napi_scheduled);

struct tc_tally tc_nic_received(const struct sk_buff *skb, struct tc_flight *flight)
{
	return tc_napi_received(skb, flight, TC_POINT_NIC_INTERRUPT);
}
