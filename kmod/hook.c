// SPDX-License-Identifier: GPL-2.0-only
#include <linux/hash.h>
#include <linux/kprobes.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/tracepoint.h>

#include "hook.h"

#define TC_FUNCTION_BITS 11

struct tc_tracepoint_module {
	struct list_head list;
	struct module *module;
};

/* Module notifiers take this, so it is never held while waiting for the RTNL. */
static DEFINE_MUTEX(tc_hook_lock);
static LIST_HEAD(tc_wanted);
static LIST_HEAD(tc_tracepoint_modules);

/*
 * All functions share one ftrace_ops: unregistering one waits for every task
 * to schedule, which would add up to seconds. An empty filter matches every
 * function, so the ops is registered only when its filter holds a function of
 * the kernel proper, and those stay in it until the end.
 */
static struct ftrace_ops tc_ops;
static struct tc_hook *tc_functions[1 << TC_FUNCTION_BITS];
static bool tc_anchored, tc_registered;

static void tc_match_tracepoint(struct tracepoint *tracepoint, void *data)
{
	struct tc_hook *hook = data;

	if (!strcmp(tracepoint->name, hook->name))
		hook->tracepoint = tracepoint;
}

static int tc_attach_tracepoint(struct tc_hook *hook)
{
	struct tc_tracepoint_module *known;
	unsigned int i;

	hook->tracepoint = NULL;
	hook->owner = NULL;
	for_each_kernel_tracepoint(tc_match_tracepoint, hook);
	list_for_each_entry(known, &tc_tracepoint_modules, list) {
		struct module *module = known->module;

		for (i = 0; !hook->tracepoint && i < module->num_tracepoints; i++) {
			tc_match_tracepoint(tracepoint_ptr_deref(&module->tracepoints_ptrs[i]), hook);
			hook->owner = module;
		}
	}
	if (!hook->tracepoint)
		return -ENOENT;
	return tracepoint_probe_register(hook->tracepoint, hook->tracepoint_handler, hook);
}

/*
 * A disabled kprobe patches nothing, and is the exported way to look a symbol
 * up. Setting an ftrace filter by name would decode every symbol's name.
 */
static unsigned long tc_function_address(const char *name)
{
	struct kprobe probe = { .symbol_name = name, .flags = KPROBE_FLAG_DISABLED };
	unsigned long address;

	if (register_kprobe(&probe))
		return 0;
	address = (unsigned long)probe.addr;
	unregister_kprobe(&probe);
	return address;
}

static struct tc_hook **tc_function_place(unsigned long address)
{
	return &tc_functions[hash_32(address, TC_FUNCTION_BITS)];
}

static noinline void tc_call_chain(const struct tc_hook *hook, unsigned long ip, struct pt_regs *regs)
{
	for (; hook; hook = READ_ONCE(hook->next))
		if (hook->address == ip)
			hook->function_handler(hook, regs);
}

static void notrace tc_on_function(unsigned long ip, unsigned long parent, struct ftrace_ops *ops,
				   struct tc_ftrace_regs *regs)
{
	const struct tc_hook *hook;

	preempt_disable_notrace();
	hook = READ_ONCE(*tc_function_place(ip));
	if (likely(hook && hook->address == ip && !hook->next))
		hook->function_handler(hook, (struct pt_regs *)regs);
	else
		tc_call_chain(hook, ip, (struct pt_regs *)regs);
	preempt_enable_notrace();
}

static int tc_attach_function(struct tc_hook *hook)
{
	struct tc_hook **place;
	int err;

	/* An address in a module is good only until that module goes. */
	if (hook->address < __START_KERNEL_map || hook->address >= MODULES_VADDR)
		hook->address = tc_function_address(hook->name);
	if (!hook->address)
		return -ENOENT;
	err = ftrace_set_filter_ip(&tc_ops, hook->address, 0, 0);
	if (err)
		return err;
	tc_anchored |= hook->address < MODULES_VADDR;
	place = tc_function_place(hook->address);
	hook->next = *place;
	/* tc_on_function() must see the hook whole. */
	smp_store_release(place, hook);
	return 0;
}

/* The caller waits for readers before the hook is attached again. */
static void tc_detach_function(struct tc_hook *hook)
{
	struct tc_hook **place = tc_function_place(hook->address);

	while (*place != hook)
		place = &(*place)->next;
	WRITE_ONCE(*place, hook->next);
}

static int tc_attach(struct tc_hook *hook)
{
	int err = 0;

	if (hook->name)
		err = hook->tracepoint_handler ? tc_attach_tracepoint(hook) : tc_attach_function(hook);
	hook->attached = !err;
	return err;
}

static void tc_detach(struct tc_hook *hook)
{
	if (hook->attached && hook->tracepoint_handler)
		tracepoint_probe_unregister(hook->tracepoint, hook->tracepoint_handler, hook);
	else if (hook->attached && hook->name)
		tc_detach_function(hook);
	hook->attached = false;
}

int tc_hooks_attach(struct tc_hook *hooks, u8 groups)
{
	struct tc_hook *hook;
	int err = 0;

	mutex_lock(&tc_hook_lock);
	for (hook = hooks; hook->groups && !err; hook++) {
		if (!(hook->groups & groups) || hook->unless & groups)
			continue;
		list_add(&hook->wanted, &tc_wanted);
		err = tc_attach(hook);
		if (!hook->essential)
			err = 0;
	}
	mutex_unlock(&tc_hook_lock);
	return err;
}

/* Function hooks fire from here on. Those that are attached later join them. */
int tc_hooks_enable_functions(void)
{
	int err = -ENOENT;

	mutex_lock(&tc_hook_lock);
	tc_ops.func = tc_on_function;
	tc_ops.flags |= TC_FTRACE_FLAGS;
	if (tc_anchored)
		err = register_ftrace_function(&tc_ops);
	tc_registered = !err;
	mutex_unlock(&tc_hook_lock);
	return err;
}

/* In the reverse order of attaching. No handler runs after this returns. */
void tc_hooks_detach_all(void)
{
	struct tc_hook *hook;

	mutex_lock(&tc_hook_lock);
	list_for_each_entry(hook, &tc_wanted, wanted)
		tc_detach(hook);
	INIT_LIST_HEAD(&tc_wanted);
	if (tc_registered)
		unregister_ftrace_function(&tc_ops);
	/* Frees the filter. 5.10 does not export ftrace_free_filter(). */
	ftrace_set_filter(&tc_ops, NULL, 0, 1);
	memset(&tc_ops, 0, sizeof(tc_ops));
	tc_registered = false;
	tc_anchored = false;
	mutex_unlock(&tc_hook_lock);
	tracepoint_synchronize_unregister();
}

static bool tc_module_loaded(const char *name)
{
	struct kobject *found = kset_find_obj(THIS_MODULE->mkobj.kobj.kset, name);

	kobject_put(found);
	return found;
}

enum tc_point_state tc_point_state(u8 point)
{
	enum tc_point_state state = TC_STATE_OFF;
	struct tc_hook *hook;

	mutex_lock(&tc_hook_lock);
	list_for_each_entry(hook, &tc_wanted, wanted) {
		if (!memchr(hook->points, point, sizeof(hook->points)))
			continue;
		if (hook->attached)
			state = TC_STATE_ON;
		else if (state == TC_STATE_OFF && (!hook->module || tc_module_loaded(hook->module)))
			state = TC_STATE_MISSING;
	}
	mutex_unlock(&tc_hook_lock);
	return state;
}

static int tc_module_event(struct notifier_block *block, unsigned long state, void *data)
{
	struct module *module = data;
	bool detached = false;
	struct tc_hook *hook;

	mutex_lock(&tc_hook_lock);
	list_for_each_entry(hook, &tc_wanted, wanted) {
		if (state == MODULE_STATE_LIVE && !hook->attached && hook->module &&
		    !strcmp(hook->module, module->name)) {
			tc_attach(hook);
		} else if (state == MODULE_STATE_GOING && hook->attached &&
			   within_module(hook->address, module)) {
			ftrace_set_filter_ip(&tc_ops, hook->address, 1, 0);
			tc_detach(hook);
			detached = true;
		}
	}
	if (detached)
		synchronize_rcu();
	mutex_unlock(&tc_hook_lock);
	return NOTIFY_OK;
}

static int tc_tracepoint_event(struct notifier_block *block, unsigned long state, void *data)
{
	struct module *module = ((struct tp_module *)data)->mod;
	struct tc_tracepoint_module *known, *next;
	struct tc_hook *hook;

	mutex_lock(&tc_hook_lock);
	if (state == MODULE_STATE_COMING) {
		known = kmalloc(sizeof(*known), GFP_KERNEL);
		if (known) {
			known->module = module;
			list_add(&known->list, &tc_tracepoint_modules);
		}
	} else if (state == MODULE_STATE_GOING) {
		list_for_each_entry(hook, &tc_wanted, wanted)
			if (hook->tracepoint_handler && hook->owner == module)
				tc_detach(hook);
		list_for_each_entry_safe(known, next, &tc_tracepoint_modules, list) {
			if (known->module == module) {
				list_del(&known->list);
				kfree(known);
			}
		}
	}
	mutex_unlock(&tc_hook_lock);
	return NOTIFY_OK;
}

static struct notifier_block tc_module_notifier = { .notifier_call = tc_module_event };
static struct notifier_block tc_tracepoint_notifier = { .notifier_call = tc_tracepoint_event };

int tc_hook_init(void)
{
	int err = register_module_notifier(&tc_module_notifier);

	if (err)
		return err;
	/* This replays the modules that are loaded, and unregistering replays their going. */
	err = register_tracepoint_module_notifier(&tc_tracepoint_notifier);
	if (err)
		unregister_module_notifier(&tc_module_notifier);
	return err;
}

void tc_hook_uninit(void)
{
	unregister_tracepoint_module_notifier(&tc_tracepoint_notifier);
	unregister_module_notifier(&tc_module_notifier);
}
