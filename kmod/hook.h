/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Hooks: tracepoints and function entries, found by name, also in modules that
 * come and go. We link no symbol of theirs. Every handler runs with preemption
 * off, which is also what keeps RCU from freeing what it has found.
 *
 * A handler gets bare registers, so each hook says what it takes: its leading
 * arguments, with commas between them, or "-" for none.
 *
 *   sk_buff    a pointer to that struct, or to char, which the handler may follow
 *   sk_buff*   a pointer to such a pointer
 *   ~sock      a pointer that is only compared; ~void is any
 *   number     an integer, a bool or an enum
 *   _          not used
 *
 * features.sh checks that against the kernel's headers, where they declare it,
 * and the recorder against the kernel's BTF, before anything is attached.
 */
#ifndef TC_HOOK_H
#define TC_HOOK_H

#include <linux/list.h>
#include <linux/ptrace.h>

#include "abi.h"
#include "compat.h"
#include "points.h"

struct seq_file;

enum tc_hook_state { TC_HOOK_OFF, TC_HOOK_MISSING, TC_HOOK_UNCHECKED, TC_HOOK_REFUSED, TC_HOOK_ON };

struct tc_hook {
	const char *name;	/* NULL: other hooks serve these points */
	const char *takes;	/* NULL: safe whatever it gets */
	const char *module;	/* the module that has it, if a kernel may lack that */
	void *tracepoint_handler;
	void (*function_handler)(const struct tc_hook *hook, const struct pt_regs *regs);
	u8 points[4];		/* that it serves */
	u8 groups;		/* attach when one of these is on, */
	u8 unless;		/* and none of these */
	u8 argument;		/* for handlers that serve many functions */
	bool needed;		/* its points do not work without it */
	bool essential;		/* no recording without it */

	/* Private to hook.c. */
	struct list_head wanted;
	struct tracepoint *tracepoint;
	struct module *owner;
	unsigned long address;
	struct tc_hook *next;	/* in its slot of the table by address */
	u8 state;
	bool listed;		/* wanted by the recording */
	bool kept;		/* stays attached without one */
};

/* Since Linux 7.0, a tracepoint no longer turns preemption off for its handlers. */
#define TC_HANDLER(name, proto, args)			\
	static __always_inline void name##_body proto;	\
	static void name##_unpreempted proto		\
	{						\
		preempt_disable_notrace();		\
		name##_body args;			\
		preempt_enable_notrace();		\
	}						\
	static __always_inline void name##_body proto

/* The handler must have been defined with TC_HANDLER. */
#define TC_TRACEPOINT(_name, _takes, handler, group, ...)				\
	{ .name = _name, .takes = _takes, .tracepoint_handler = handler##_unpreempted,	\
	  .groups = TC_GROUP_##group, __VA_ARGS__ }
#define TC_FUNCTION(_name, _takes, handler, group, ...)			\
	{ .name = _name, .takes = _takes, .function_handler = handler,	\
	  .groups = TC_GROUP_##group, __VA_ARGS__ }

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
int tc_hooks_keep(struct tc_hook *hooks, bool keep);
void tc_hooks_show(struct seq_file *file, const struct tc_hook *hooks);
int tc_hooks_check(const struct tc_check *check);
void tc_hooks_forget_checks(void);
enum tc_point_state tc_point_state(u8 point);

#endif
