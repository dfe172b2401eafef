// SPDX-License-Identifier: GPL-2.0-only
#include <linux/ctype.h>
#include <linux/uaccess.h>

#include "prelude.h"
#include "probe.h"
#include "stamp.h"

static DEFINE_PER_CPU(bool, tc_probing);
static char tc_probe_names[TC_MAX_PROBES][TC_NAME_LEN];
struct tc_hook tc_probe_hooks[TC_MAX_PROBES + 1];

/* The entry may have outlived its skb. This reads through no pointer that could fault. */
static bool tc_probe_sees(const struct tc_flight *flight, const struct sk_buff *skb)
{
	const unsigned char *head;
	u64 word;

	return !copy_from_kernel_nofault(&head, &skb->head, sizeof(head)) &&
	       !copy_from_kernel_nofault(&word, head + flight->network, sizeof(word)) &&
	       head == flight->head && word == flight->network_word;
}

/* The argument is a key. Only one that a default point has seen as an skb is looked into. */
static void tc_on_probe(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const void *skb = tc_argument(regs, hook->argument);
	struct tc_flight *flight;

	if (!skb || in_nmi() || this_cpu_xchg(tc_probing, true))
		return;
	flight = tc_slots_find(&tc_flights, skb);
	if (flight && flight->state != TC_FLIGHT_SENT && tc_probe_sees(flight, skb))
		tc_flight_stamp_now(flight, hook->points[0]);
	else
		tc_prelude_add(skb, hook->points[0]);
	this_cpu_write(tc_probing, false);
}

static bool tc_is_symbol(const char *name)
{
	size_t i, length = strnlen(name, TC_NAME_LEN);

	for (i = 0; i < length; i++)
		if (!isalnum(name[i]) && name[i] != '_')
			return false;
	return length && length < TC_NAME_LEN;
}

int tc_probes_start(const struct tc_config *config)
{
	unsigned int i;
	int cpu;

	for_each_possible_cpu(cpu)
		per_cpu(tc_probing, cpu) = false;
	memset(tc_probe_hooks, 0, sizeof(tc_probe_hooks));
	for (i = 0; i < TC_MAX_PROBES && config->probes[i].argument; i++) {
		if (config->probes[i].argument > 6 || !tc_is_symbol(config->probes[i].function))
			return -EINVAL;
		memcpy(tc_probe_names[i], config->probes[i].function, TC_NAME_LEN);
		tc_probe_hooks[i] = (struct tc_hook)TC_FUNCTION(tc_probe_names[i], NULL, tc_on_probe, PROBE,
			.argument = config->probes[i].argument, .points = { TC_POINT_PROBE + i });
	}
	return 0;
}
