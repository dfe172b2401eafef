// SPDX-License-Identifier: GPL-2.0-only
#include <linux/delay.h>
#include <linux/module.h>
#include <linux/seq_file.h>

#include "busy.h"
#include "connection.h"
#include "device.h"
#include "drop.h"
#include "filter.h"
#include "fine.h"
#include "fingerprint.h"
#include "flight.h"
#include "hardware.h"
#include "held.h"
#include "histogram.h"
#include "late.h"
#include "leg.h"
#include "lift.h"
#include "names.h"
#include "napi.h"
#include "order.h"
#include "prelude.h"
#include "probe.h"
#include "receive.h"
#include "ring.h"
#include "sched.h"
#include "sender.h"
#include "session.h"
#include "settings.h"
#include "sleep.h"
#include "socket.h"
#include "stack.h"
#include "stream.h"
#include "tcp.h"
#include "transmit.h"
#include "verdict.h"

#define TC_ALL_GROUPS \
	(TC_GROUP_BOUNDARY | TC_GROUP_DEFAULT | TC_GROUP_FINE | TC_GROUP_PROBE | TC_GROUP_SCHED | TC_GROUP_STACKS | \
	 TC_GROUP_HARDWARE)
#define TC_MAX_TRIGGER_NS (3600 * NSEC_PER_SEC)

DEFINE_MUTEX(tc_session_lock);
static DECLARE_WAIT_QUEUE_HEAD(tc_closed);
static bool tc_opened, tc_running;

static struct tc_hook *const tc_core_hooks[] = {
	tc_sched_hooks, tc_busy_hooks, tc_drop_hooks, tc_socket_hooks, tc_tcp_hooks, tc_connection_hooks, tc_fine_hooks,
	tc_probe_hooks, tc_receive_hooks, tc_hardware_hooks, tc_transmit_hooks, tc_lift_hooks,
};

bool tc_session_running(void)
{
	return tc_running;
}

/* Needs tc_session_lock. */
void tc_session_show_hooks(struct seq_file *file)
{
	struct tc_provider *provider;
	unsigned int i;

	seq_puts(file, "#    name kind module takes headers need state\n");
	tc_hooks_show(file, tc_egress_hooks);
	tc_hooks_show(file, tc_ingress_hooks);
	tc_hooks_show(file, tc_irq_hooks);
	for (i = 0; i < ARRAY_SIZE(tc_core_hooks); i++)
		tc_hooks_show(file, tc_core_hooks[i]);
	list_for_each_entry(provider, &tc_providers, list)
		for (i = 0; i < ARRAY_SIZE(provider->hooks) && provider->hooks[i]; i++)
			tc_hooks_show(file, provider->hooks[i]);
}

static int tc_config_check(const struct tc_config *config)
{
	if (config->abi != TC_ABI)
		return -EPROTO;
	if (memchr_inv(config->reserved, 0, sizeof(config->reserved)) ||
	    config->groups & ~TC_ALL_GROUPS || !config->sample || config->sample > TC_MAX_SAMPLE ||
	    config->carry > TC_ROOM_FULL || config->trigger_ns > TC_MAX_TRIGGER_NS ||
	    config->count > S64_MAX)
		return -EINVAL;
	if (config->groups & TC_GROUP_STACKS &&
	    (!(config->groups & TC_GROUP_SCHED) || config->late_ns < TC_MIN_LATE_NS || config->late_ns > TC_MAX_LATE_NS))
		return -EINVAL;
	/* Those groups have stamps that come after a leg has gone, and more than it can hold. */
	if (config->slow_ns && (config->slow_ns < TC_MIN_SLOW_NS || config->slow_ns > TC_MAX_TRIGGER_NS ||
				config->carry != TC_ROOM_NONE ||
				config->groups & (TC_GROUP_FINE | TC_GROUP_PROBE | TC_GROUP_HARDWARE)))
		return -EINVAL;
	return 0;
}

/* 0 stands for never. */
static u64 tc_limit_in_cycles(u64 ns)
{
	return ns ? ns / 1000 * tsc_khz / 1000 : S64_MAX;
}

static int tc_session_reset(const struct tc_config *config)
{
	struct tc_provider *provider;

	tc_settings = (struct tc_settings){
		.slow = config->slow_ns ? tc_limit_in_cycles(config->slow_ns) : 0,
		.trigger = tc_limit_in_cycles(config->trigger_ns),
		.late = tc_limit_in_cycles(config->groups & TC_GROUP_STACKS ? config->late_ns : 0),
		.late_ns = config->late_ns,
		.sample = config->sample,
		.path_mtu = config->path_mtu,
		.vhost_work = config->vhost_work ?: sizeof(wait_queue_entry_t),
		.groups = config->groups | TC_GROUP_BOUNDARY,
		/* Appending may allocate, which PREEMPT_RT forbids in a tracepoint. */
		.carry = IS_ENABLED(CONFIG_PREEMPT_RT) ? TC_ROOM_NONE : config->carry,
		.prelude = config->groups & (TC_GROUP_FINE | TC_GROUP_PROBE),
		.limited = config->count,
		.budget = ATOMIC64_INIT(config->count),
	};
	tc_settings.notable = min(tc_settings.trigger, tc_settings.late);
	tc_ring_reset(config->slow_ns);
	tc_late_reset();
	tc_stack_reset();
	tc_sleep_reset();
	tc_busy_start();
	tc_leg_reset();
	tc_names_reset();
	tc_napi_reset();
	tc_prelude_reset();
	tc_sender_reset();
	tc_stream_reset();
	tc_connection_reset();
	tc_fine_reset();
	list_for_each_entry(provider, &tc_providers, list) {
		if (provider->reset)
			provider->reset();
		if (provider->delivered)
			tc_settings.delivered = provider->delivered;
	}
	return tc_flight_reset();
}

static void tc_always_on_free(void)
{
	tc_histograms_free();
	tc_held_free();
}

static int tc_always_on_start(void)
{
	tc_always_on_free();
	return tc_is_always_on() ? tc_ring_open_slow() ?: tc_histograms_start() ?: tc_held_start() : 0;
}

static int tc_session_attach(void)
{
	/* Until the recording is live, this only notes which flows are already under way. */
	int err = tc_hooks_attach(tc_egress_hooks, tc_settings.groups);
	struct tc_provider *provider;
	unsigned int i;

	if (!err && tc_settings.carry != TC_ROOM_NONE)
		msleep(TC_ORDER_WATCH_MS);
	list_for_each_entry(provider, &tc_providers, list)
		for (i = 0; i < ARRAY_SIZE(provider->hooks) && provider->hooks[i]; i++)
			err = err ?: tc_hooks_attach(provider->hooks[i], tc_settings.groups);
	for (i = 0; i < ARRAY_SIZE(tc_core_hooks); i++)
		err = err ?: tc_hooks_attach(tc_core_hooks[i], tc_settings.groups);
	err = err ?: tc_hooks_enable_functions() ?: tc_hooks_attach(tc_ingress_hooks, tc_settings.groups);
	/* Legs begin only once all hooks are on, so that they are whole. */
	smp_store_release(&tc_settings.live, !err);
	return err;
}

static int tc_session_start_locked(const struct tc_config *config)
{
	int err = tc_running ? -EBUSY : tc_config_check(config);

	if (err)
		return err;
	err = tc_session_reset(config) ?: tc_always_on_start();
	if (err)
		return err;
	err = tc_probes_start(config) ?: tc_sched_start(config) ?: tc_order_start(config);
	if (err)
		return err;
	err = tc_filter_start(config);
	if (err)
		return err;
	tc_verdicts_start(tc_filter.source.filter, tc_filter.source.len);
	err = tc_devices_start(config);
	if (err)
		goto stop_filter;
	tc_fingerprints_start();
	err = tc_hardware_start(config) ?: tc_session_attach();
	if (err)
		goto detach;
	tc_running = true;
	return 0;

detach:
	tc_hooks_detach_all();
	tc_busy_stop();
	tc_fingerprints_stop();
	tc_devices_stop();
stop_filter:
	tc_filter_stop();
	return err;
}

static void tc_session_stop_locked(void)
{
	if (!tc_running)
		return;
	WRITE_ONCE(tc_settings.live, false);
	tc_hooks_detach_all();
	tc_busy_stop();
	tc_stack_name_frames(true);
	tc_fingerprints_stop();
	tc_devices_stop();
	tc_filter_stop();
	tc_ring_mark_stopped();
	tc_running = false;
}

int tc_session_start(const struct tc_config *config)
{
	int err;

	mutex_lock(&tc_session_lock);
	err = tc_session_start_locked(config);
	mutex_unlock(&tc_session_lock);
	return err;
}

void tc_session_tend(void)
{
	mutex_lock(&tc_session_lock);
	if (tc_running) {
		tc_late_expire();
		tc_busy_tend();
		tc_stack_name_frames(false);
	}
	mutex_unlock(&tc_session_lock);
}

void tc_session_note_clock(const struct tc_nic_clock *reading)
{
	mutex_lock(&tc_session_lock);
	if (tc_running)
		tc_ring_write(TC_RECORD_EVENT, TC_POINT_NIC_CLOCK, reading->ns, reading->tsc, 0, reading->ifindex,
			      reading->error);
	mutex_unlock(&tc_session_lock);
}

long tc_session_take(struct tc_row __user *rows)
{
	long count;

	mutex_lock(&tc_session_lock);
	count = tc_histograms_take(rows);
	mutex_unlock(&tc_session_lock);
	return count;
}

void tc_session_stop(void)
{
	mutex_lock(&tc_session_lock);
	tc_session_stop_locked();
	mutex_unlock(&tc_session_lock);
}

/* A /proc file does not pin its module, and a reader in poll() sleeps on a queue in ours. */
int tc_session_open(void)
{
	int err;

	mutex_lock(&tc_session_lock);
	err = tc_opened ? -EBUSY : tc_ring_open();
	if (!err && !try_module_get(THIS_MODULE)) {
		tc_ring_close();
		err = -ENODEV;
	}
	if (!err)
		WRITE_ONCE(tc_opened, true);
	mutex_unlock(&tc_session_lock);
	return err;
}

void tc_session_close(void)
{
	mutex_lock(&tc_session_lock);
	tc_session_stop_locked();
	tc_hooks_forget_checks();
	tc_always_on_free();
	tc_ring_close();
	module_put(THIS_MODULE);
	WRITE_ONCE(tc_opened, false);
	mutex_unlock(&tc_session_lock);
	wake_up(&tc_closed);
}

/* The capture's header describes the node, so a change of modules ends the recording. */
void tc_provider_register(struct tc_provider *provider)
{
	mutex_lock(&tc_session_lock);
	tc_session_stop_locked();
	list_add(&provider->list, &tc_providers);
	mutex_unlock(&tc_session_lock);
}
EXPORT_SYMBOL_GPL(tc_provider_register);

void tc_provider_unregister(struct tc_provider *provider)
{
	mutex_lock(&tc_session_lock);
	tc_session_stop_locked();
	list_del(&provider->list);
	mutex_unlock(&tc_session_lock);
	/* Give the recorder time to finish, so that the core can be removed next. */
	wait_event_killable_timeout(tc_closed, !READ_ONCE(tc_opened), 10 * HZ);
}
EXPORT_SYMBOL_GPL(tc_provider_unregister);
