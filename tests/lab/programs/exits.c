// SPDX-License-Identifier: MIT
/* Leaves the guest as often as it can, with CPUID, and prints a line for every thousand times. */
#include <stdio.h>

int main(void)
{
	unsigned int a, b, c, d;

	do {
		for (int i = 0; i < 1000; i++)
			__asm__ volatile("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "0"(0x80000005));
	} while (puts("cycle") != EOF && !fflush(stdout));
	return 1;
}
