// SPDX-License-Identifier: GPL-2.0-only
#include <linux/hash.h>
#include <linux/kprobes.h>
#include <linux/module.h>
#include <linux/seq_file.h>
#include <linux/slab.h>
#include <linux/tracepoint.h>

#include "hook.h"
#include "ring.h"

#define TC_FUNCTION_BITS 11

struct tc_answer {
	struct list_head list;
	struct tc_check check;
};

struct tc_tracepoint_module {
	struct list_head list;
	struct module *module;
};

/* Module notifiers take this, so it is never held while waiting for the RTNL. */
static DEFINE_MUTEX(tc_hook_lock);
static LIST_HEAD(tc_wanted);
static LIST_HEAD(tc_tracepoint_modules);
static LIST_HEAD(tc_answers);
static bool tc_checking;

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

static bool tc_find_tracepoint(struct tc_hook *hook)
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
	return hook->tracepoint;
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

static struct tc_hook **tc_function_slot(unsigned long address)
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
	hook = READ_ONCE(*tc_function_slot(ip));
	if (likely(hook && hook->address == ip && !hook->next))
		hook->function_handler(hook, (struct pt_regs *)regs);
	else
		tc_call_chain(hook, ip, (struct pt_regs *)regs);
	preempt_enable_notrace();
}

static bool tc_find_function(struct tc_hook *hook)
{
	/* An address in a module is good only until that module goes. */
	if (hook->address < __START_KERNEL_map || hook->address >= MODULES_VADDR)
		hook->address = tc_function_address(hook->name);
	return hook->address;
}

static int tc_attach_function(struct tc_hook *hook)
{
	int err = ftrace_set_filter_ip(&tc_ops, hook->address, 0, 0);
	struct tc_hook **slot;

	if (err)
		return err;
	tc_anchored |= hook->address < MODULES_VADDR;
	slot = tc_function_slot(hook->address);
	hook->next = *slot;
	/* tc_on_function() must see the hook whole. */
	smp_store_release(slot, hook);
	return 0;
}

/* The caller waits for readers before the hook is attached again. */
static void tc_detach_function(struct tc_hook *hook)
{
	struct tc_hook **slot = tc_function_slot(hook->address);

	while (*slot != hook)
		slot = &(*slot)->next;
	WRITE_ONCE(*slot, hook->next);
}

static bool tc_is_about(const struct tc_check *check, const struct tc_hook *hook)
{
	return hook->takes && !strcmp(check->name, hook->name) && !strcmp(check->takes, hook->takes);
}

/* Whether the kernel's headers declare it as the hook says. */
static bool tc_is_declared(const struct tc_hook *hook)
{
	char entry[2 * TC_NAME_LEN + 4];

	snprintf(entry, sizeof(entry), " %s(%s)", hook->name, hook->takes);
	return strstr(TC_DECLARED, entry);
}

static enum tc_hook_state tc_permission(const struct tc_hook *hook)
{
	const struct tc_answer *answer;

	if (!hook->takes || !tc_checking || hook->kept)
		return TC_HOOK_ON;
	list_for_each_entry(answer, &tc_answers, list)
		if (tc_is_about(&answer->check, hook))
			return answer->check.allowed ? TC_HOOK_ON : TC_HOOK_REFUSED;
	return TC_HOOK_UNCHECKED;
}

static int tc_attach(struct tc_hook *hook)
{
	int err;

	if (!hook->name || hook->state == TC_HOOK_ON) {
		hook->state = TC_HOOK_ON;
		return 0;
	}
	hook->state = TC_HOOK_MISSING;
	if (!(hook->tracepoint_handler ? tc_find_tracepoint(hook) : tc_find_function(hook)))
		return -ENOENT;
	hook->state = tc_permission(hook);
	if (hook->state == TC_HOOK_UNCHECKED)
		tc_ring_ask_for_checks();
	if (hook->state != TC_HOOK_ON)
		return -EPROTOTYPE;
	if (hook->tracepoint_handler)
		err = tracepoint_probe_register(hook->tracepoint, hook->tracepoint_handler, hook);
	else
		err = tc_attach_function(hook);
	if (err)
		hook->state = TC_HOOK_MISSING;
	return err;
}

static void tc_detach(struct tc_hook *hook)
{
	if (hook->state == TC_HOOK_ON && hook->tracepoint_handler)
		tracepoint_probe_unregister(hook->tracepoint, hook->tracepoint_handler, hook);
	else if (hook->state == TC_HOOK_ON && hook->name)
		tc_detach_function(hook);
	hook->state = TC_HOOK_OFF;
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
		hook->listed = true;
		err = tc_attach(hook);
		if (!hook->essential)
			err = 0;
	}
	mutex_unlock(&tc_hook_lock);
	return err;
}

/*
 * For a table that begins with tracepoints of the kernel proper. No recorder is
 * there to check them, so the headers must have.
 */
int tc_hooks_keep(struct tc_hook *hooks, bool keep)
{
	struct tc_hook *hook;
	int err = 0;

	mutex_lock(&tc_hook_lock);
	for (hook = hooks; hook->name && !err; hook++) {
		hook->kept = keep && tc_is_declared(hook);
		if (keep)
			err = hook->kept ? tc_attach(hook) : -EPROTOTYPE;
		else if (!hook->listed)
			tc_detach(hook);
	}
	mutex_unlock(&tc_hook_lock);
	return err;
}

void tc_hooks_show(struct seq_file *file, const struct tc_hook *hooks)
{
	static const char *const states[] = { "off", "missing", "unchecked", "refused", "on" };
	const struct tc_hook *hook;

	for (hook = hooks; hook->groups; hook++)
		if (hook->takes)
			seq_printf(file, "hook %-28s %-10s %-12s %-31s %-10s %-9s %s\n", hook->name,
				   hook->tracepoint_handler ? "tracepoint" : "function", hook->module ?: "-",
				   hook->takes, tc_is_declared(hook) ? "declared" : "undeclared",
				   hook->essential ? "essential" : "optional", states[READ_ONCE(hook->state)]);
}

/* NULL stands for all modules. */
static void tc_forget_answers(const char *module)
{
	struct tc_answer *answer, *next;

	list_for_each_entry_safe(answer, next, &tc_answers, list) {
		if (!module || !strcmp(answer->check.module, module)) {
			list_del(&answer->list);
			kfree(answer);
		}
	}
}

/* Takes the recorder's answer, and attaches the hooks that were waiting for it. */
int tc_hooks_check(const struct tc_check *check)
{
	struct tc_answer *answer;
	struct tc_hook *hook;

	if (check->name[TC_NAME_LEN - 1] || check->takes[TC_NAME_LEN - 1] || check->module[TC_NAME_LEN - 1])
		return -EINVAL;
	answer = kmalloc(sizeof(*answer), GFP_KERNEL);
	if (!answer)
		return -ENOMEM;
	answer->check = *check;
	mutex_lock(&tc_hook_lock);
	tc_checking = true;
	list_add(&answer->list, &tc_answers);
	list_for_each_entry(hook, &tc_wanted, wanted)
		if (hook->state == TC_HOOK_UNCHECKED && tc_is_about(check, hook))
			tc_attach(hook);
	mutex_unlock(&tc_hook_lock);
	return 0;
}

void tc_hooks_forget_checks(void)
{
	mutex_lock(&tc_hook_lock);
	tc_forget_answers(NULL);
	tc_checking = false;
	mutex_unlock(&tc_hook_lock);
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

/* In the reverse order of attaching. No handler but a kept one runs after this returns. */
void tc_hooks_detach_all(void)
{
	struct tc_hook *hook;

	mutex_lock(&tc_hook_lock);
	list_for_each_entry(hook, &tc_wanted, wanted) {
		hook->listed = false;
		if (!hook->kept)
			tc_detach(hook);
	}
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

/* One hook is enough for a point, unless another that it needs is absent. */
enum tc_point_state tc_point_state(u8 point)
{
	bool on = false, missing = false, broken = false;
	struct tc_hook *hook;

	mutex_lock(&tc_hook_lock);
	list_for_each_entry(hook, &tc_wanted, wanted) {
		if (!memchr(hook->points, point, sizeof(hook->points)))
			continue;
		if (hook->state == TC_HOOK_ON) {
			on = true;
		} else if (!hook->module || tc_module_loaded(hook->module)) {
			missing = true;
			broken |= hook->needed;
		}
	}
	mutex_unlock(&tc_hook_lock);
	return on && !broken ? TC_STATE_ON : missing ? TC_STATE_MISSING : TC_STATE_OFF;
}

static int tc_module_event(struct notifier_block *block, unsigned long state, void *data)
{
	struct module *module = data;
	bool detached = false;
	struct tc_hook *hook;

	mutex_lock(&tc_hook_lock);
	if (state != MODULE_STATE_LIVE)
		tc_forget_answers(module->name);
	list_for_each_entry(hook, &tc_wanted, wanted) {
		if (state == MODULE_STATE_LIVE && hook->module && !strcmp(hook->module, module->name)) {
			tc_attach(hook);
		} else if (state == MODULE_STATE_GOING && hook->state == TC_HOOK_ON &&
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
	/* For the hooks that were kept. */
	tracepoint_synchronize_unregister();
}
