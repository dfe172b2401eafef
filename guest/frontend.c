// SPDX-License-Identifier: GPL-2.0-only
/* The guest's side: virtio-net and xen-netfront devices lead to a host, so they carry capsules. */
#include <linux/kernel_stat.h>
#include <linux/module.h>
#include <xen/xen.h>
#ifdef CONFIG_XEN
#include <asm/xen/hypercall.h>
#include <xen/interface/vcpu.h>
#include <xen/xen-ops.h>
#endif

#include "device.h"
#include "napi.h"
#include "session.h"

/* netback copies this much of a frame. One byte more, and it maps the guest's page, at far more cost. */
#define TC_XEN_COPY_LEN 128

static DEFINE_PER_CPU(unsigned long, tc_stolen_at);

/* How long this vCPU has been ready to run and kept from it. No hypercall tells that to dom0. */
static u64 tc_stolen_ns(void)
{
#ifdef CONFIG_XEN
	struct vcpu_runstate_info info;

	if (xen_domain() &&
	    !HYPERVISOR_vcpu_op(VCPUOP_get_runstate_info, xen_vcpu_nr(smp_processor_id()), &info))
		return info.time[RUNSTATE_runnable];
#endif
	return kcpustat_this_cpu->cpustat[CPUTIME_STEAL];
}

static tc_rare void tc_log_stolen_time(void)
{
	__this_cpu_write(tc_stolen_at, jiffies);
	if (tc_settings.groups & TC_GROUP_SCHED)
		tc_event(TC_POINT_STOLEN_TIME, 0, smp_processor_id(), 0, tc_stolen_ns());
}

static struct tc_tally tc_frontend_received(const struct sk_buff *skb, struct tc_flight *flight)
{
	unsigned long tick = jiffies;

	if (flight && unlikely(__this_cpu_read(tc_stolen_at) != tick))
		tc_rarely0(tc_log_stolen_time);
	return tc_napi_received(skb, flight, TC_POINT_GUEST_INTERRUPT);
}

static bool tc_frontend_classify(const struct net_device *dev, struct tc_device *device)
{
	if (tc_device_on_bus(dev, "xen"))
		device->frame_limit = TC_XEN_COPY_LEN;
	else if (!tc_device_on_bus(dev, "virtio"))
		return false;
	device->kind = TC_FRONTEND;
	device->room = TC_ROOM_FULL;
	device->receive_point = TC_POINT_DRIVER_RECEIVE;
	device->transmit_point = TC_POINT_DRIVER_TRANSMIT;
	device->received = tc_frontend_received;
	return true;
}

/* The core's device and NAPI hooks serve these points. */
static struct tc_hook tc_frontend_hooks[] = {
	{ .groups = TC_GROUP_BOUNDARY, .points = { TC_POINT_DRIVER_TRANSMIT, TC_POINT_DRIVER_RECEIVE } },
	{ .groups = TC_GROUP_DEFAULT, .points = { TC_POINT_GUEST_INTERRUPT } },
	{ .groups = TC_GROUP_SCHED, .points = { TC_POINT_STOLEN_TIME } },
	{}
};

static struct tc_provider tc_frontend = {
	.hooks = { tc_frontend_hooks },
	.classify = tc_frontend_classify,
};

static int __init tc_frontend_init(void)
{
	tc_provider_register(&tc_frontend);
	return 0;
}
module_init(tc_frontend_init);

static void __exit tc_frontend_exit(void)
{
	tc_provider_unregister(&tc_frontend);
}
module_exit(tc_frontend_exit);

MODULE_DESCRIPTION("Time Capsule: points in virtio and Xen guests");
MODULE_LICENSE("GPL");
MODULE_VERSION(TC_VERSION);
