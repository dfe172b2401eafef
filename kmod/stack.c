// SPDX-License-Identifier: GPL-2.0-only
#include <linux/hash.h>
#include <linux/jhash.h>
#include <linux/random.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>
#include <asm/unwind.h>

#include "names.h"
#include "stack.h"

#define TC_STACK_FRAMES		48
#define TC_FRAME_BITS		14
#define TC_FRAMES		(2 << TC_FRAME_BITS)
#define TC_FRAME_TRIES		16
#define TC_FRAME_UNKNOWN	U16_MAX

/*
 * A frame's number is its slot plus one, for the whole recording. An interrupt
 * can land on any instruction, so those addresses have the upper half to
 * themselves and cannot crowd out the callers, which are far fewer.
 */
static struct tc_frames {
	unsigned long addresses[TC_FRAMES];
	char *names[TC_FRAMES];			/* a module's function takes long to look up */
	DECLARE_BITMAP(used, TC_FRAMES);
	DECLARE_BITMAP(named, TC_FRAMES);	/* since named_at */
	unsigned long named_at;
	u64 secret;				/* so that a slot says nothing of its address */
} *tc_frames;

static u16 tc_frame_number(unsigned long address, bool interrupted)
{
	unsigned int first = hash_64(address * tc_frames->secret, TC_FRAME_BITS), try;

	for (try = 0; try < TC_FRAME_TRIES; try++) {
		unsigned int slot = (first + try) % (TC_FRAMES / 2) + interrupted * (TC_FRAMES / 2);
		unsigned long *place = &tc_frames->addresses[slot];
		unsigned long found = READ_ONCE(*place) ?: cmpxchg(place, 0, address);

		if (found && found != address)
			continue;
		if (!test_bit(slot, tc_frames->used))
			set_bit(slot, tc_frames->used);
		return slot + 1;
	}
	tc_count(frames_full);
	return TC_FRAME_UNKNOWN;
}

static u32 tc_stack_unwind(struct unwind_state *state)
{
	unsigned long callers[TC_STACK_FRAMES];
	u16 frames[TC_STACK_FRAMES];
	unsigned int count = 0, i;
	u32 key;

	for (; count < TC_STACK_FRAMES && !unwind_done(state); unwind_next_frame(state)) {
		callers[count] = unwind_get_return_address(state);
		if (!callers[count])
			break;
		count++;
	}
	if (!count)
		return 0;
	key = tc_name_address((void *)(long)jhash2((u32 *)callers, 2 * count, 0)) ?: 1;
	if (!tc_name_due(TC_NAME_STACK, key, 0))
		return key;
	/* A call may be its function's last instruction, and then returns into the next function. */
	for (i = 0; i < count; i++)
		frames[i] = tc_frame_number(callers[i] - 1, false);
	tc_name_write(TC_NAME_STACK, key, 0, frames, count * sizeof(*frames));
	return key;
}

u64 tc_stack_of_task(struct task_struct *task)
{
	struct unwind_state state;

	unwind_start(&state, task, NULL, NULL);
	return tc_stack_unwind(&state);
}

u64 tc_stack_of_function(const void *function)
{
	return (u64)tc_frame_number((unsigned long)function, true) << 32;
}

/* The unwinder starts at the interrupted function's caller. */
u64 tc_stack_at(struct pt_regs *regs)
{
	struct unwind_state state;

	unwind_start(&state, current, regs, NULL);
	return tc_stack_of_function((void *)regs->ip) | tc_stack_unwind(&state);
}

void tc_stack_name_frames(bool last)
{
	char text[TC_NAME_LEN];
	unsigned long slot;
	const char *name;

	if (last || time_after_eq(jiffies, tc_frames->named_at + HZ)) {
		bitmap_zero(tc_frames->named, TC_FRAMES);
		tc_frames->named_at = jiffies;
	}
	for_each_set_bit(slot, tc_frames->used, TC_FRAMES) {
		if (__test_and_set_bit(slot, tc_frames->named))
			continue;
		clear_bit(slot, tc_frames->used);
		name = tc_frames->names[slot];
		if (!name) {
			tc_print_function(text, sizeof(text), (void *)tc_frames->addresses[slot]);
			tc_frames->names[slot] = kstrdup(text, GFP_KERNEL);
			name = text;
		}
		tc_name_write(TC_NAME_FRAME, slot + 1, 0, name, strlen(name));
		cond_resched();
	}
}

static void tc_stack_forget_names(void)
{
	unsigned int slot;

	for (slot = 0; slot < TC_FRAMES; slot++)
		kfree(tc_frames->names[slot]);
}

void tc_stack_reset(void)
{
	tc_stack_forget_names();
	memset(tc_frames, 0, sizeof(*tc_frames));
	tc_frames->named_at = jiffies;
	tc_frames->secret = get_random_u64() | 1;
}

int tc_stack_init(void)
{
	tc_frames = vzalloc(sizeof(*tc_frames));
	return tc_frames ? 0 : -ENOMEM;
}

void tc_stack_uninit(void)
{
	tc_stack_forget_names();
	vfree(tc_frames);
}
