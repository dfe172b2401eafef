/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Calls that a hook makes rarely. An ordinary call has its caller save
 * registers on every hit, which costs a small hook a third of its instructions.
 * A tc_rare function saves them itself, and tc_rarelyN() tells the compiler so.
 * Its N arguments are full words, and its result is a pointer or nothing. It
 * may be called in the ordinary way too.
 */
#ifndef TC_RARE_H
#define TC_RARE_H

#include <linux/compiler.h>
#include <asm/asm.h>

#if defined(CONFIG_CC_IS_GCC) && __has_attribute(__no_caller_saved_registers__)

/* Older kernels have no name for this attribute. */
#define tc_attribute(name) __attribute__((name))
#define tc_rare __cold noinline __noclone tc_attribute(__no_caller_saved_registers__)

#define tc_call_rare(function, ...) ({							\
	void *tc_result;								\
											\
	asm volatile("call %P[called]" : "=a" (tc_result), ASM_CALL_CONSTRAINT		\
		     : [called] "i" (function), ##__VA_ARGS__ : "memory", "cc");	\
	tc_result;									\
})
#define tc_rarely0(function) tc_call_rare(function)
#define tc_rarely1(function, first) tc_call_rare(function, "D" (first))
#define tc_rarely2(function, first, second) tc_call_rare(function, "D" (first), "S" (second))

#else

#define tc_rare __cold noinline
#define tc_rarely0(function) function()
#define tc_rarely1(function, first) function(first)
#define tc_rarely2(function, first, second) function(first, second)

#endif

#endif
