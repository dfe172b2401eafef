/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Hooks: tracepoints and function entries, found by name, also in modules that
 * come and go. We link no symbol of theirs. Every handler runs with preemption
 * off.
 */
#ifndef TC_HOOK_H
#define TC_HOOK_H

#include <linux/list.h>
#include <linux/ptrace.h>

#include "compat.h"
#include "points.h"

struct tc_hook {
	const char *name;	/* NULL: other hooks serve these points */
	const char *module;	/* the module that has it, if a kernel may lack that */
	void *tracepoint_handler;
	void (*function_handler)(const struct tc_hook *hook, const struct pt_regs *regs);
	u8 points[4];		/* that it serves */
	u8 groups;		/* attach when one of these is on, */
	u8 unless;		/* and none of these */
	u8 argument;		/* for handlers that serve many functions */
	bool essential;		/* no recording without it */

	/* Private to hook.c. */
	struct list_head wanted;
	struct tracepoint *tracepoint;
	struct module *owner;
	unsigned long address;
	struct tc_hook *next;	/* in its place of the table by address */
	bool attached;
};

#define TC_TRACEPOINT(_name, handler, group, ...) \
	{ .name = _name, .tracepoint_handler = handler, .groups = TC_GROUP_##group, __VA_ARGS__ }
#define TC_FUNCTION(_name, handler, group, ...) \
	{ .name = _name, .function_handler = handler, .groups = TC_GROUP_##group, __VA_ARGS__ }

/* n counts from 1. */
static __always_inline void *tc_argument(const struct pt_regs *regs, unsigned int n)
{
	switch (n) {
	case 1: return (void *)regs->di;
	case 2: return (void *)regs->si;
	case 3: return (void *)regs->dx;
	case 4: return (void *)regs->cx;
	case 5: return (void *)regs->r8;
	default: return (void *)regs->r9;
	}
}

enum tc_point_state { TC_STATE_OFF, TC_STATE_MISSING, TC_STATE_ON };

int tc_hook_init(void);
void tc_hook_uninit(void);
/* hooks ends with an entry whose groups is 0. */
int tc_hooks_attach(struct tc_hook *hooks, u8 groups);
int tc_hooks_enable_functions(void);
void tc_hooks_detach_all(void);
enum tc_point_state tc_point_state(u8 point);

#endif
