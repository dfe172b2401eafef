// SPDX-License-Identifier: GPL-2.0-only
/*
 * For a KVM guest whose instructions are counted. After QEMU has injected an
 * interrupt, it takes it to be pending still, until the guest leaves or runs
 * PAUSE. If one of QEMU's timers is due before that, the interrupt comes again,
 * even with interrupts off, and the guest deadlocks or crashes. So every
 * interrupt here begins with PAUSE. The guest has one CPU, and no page table isolation.
 */
#include <linux/module.h>
#include <asm/desc.h>

#define STUB_BYTES 8

static gate_desc gates[IDT_ENTRIES];
static unsigned long handlers[IDT_ENTRIES] __used;

asm(".pushsection .text\n"
	"pause_stubs: vector = 0\n"
	".rept " __stringify(IDT_ENTRIES) "\n"
	"pause; jmp *handlers + 8 * vector(%rip); vector = vector + 1\n"
	".endr\n"
	".popsection");

/* With no exit, the module stays. */
static int __init pause_init(void)
{
	struct desc_ptr table;
	unsigned long stubs;
	int vector;

	asm("lea pause_stubs(%%rip), %0" : "=r" (stubs));
	store_idt(&table);
	memcpy(gates, (void *)table.address, sizeof(gates));
	for (vector = FIRST_EXTERNAL_VECTOR; vector < IDT_ENTRIES; vector++) {
		unsigned long stub = stubs + vector * STUB_BYTES;

		handlers[vector] = gate_offset(&gates[vector]);
		gates[vector].offset_low = stub;
		gates[vector].offset_middle = stub >> 16;
		gates[vector].offset_high = stub >> 32;
	}
	table.address = (unsigned long)gates;
	native_load_idt(&table);
	return 0;
}
module_init(pause_init);

MODULE_DESCRIPTION("Time Capsule's benchmark: keeps QEMU from delivering an interrupt twice");
MODULE_LICENSE("GPL");
