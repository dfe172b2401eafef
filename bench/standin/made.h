/* SPDX-License-Identifier: MIT */
/* The records that standin makes and readback expects. */
#ifndef MADE_H
#define MADE_H

#include <stdint.h>

#include "abi.h"

/* number counts a CPU's records from 0, the lost ones too. Every byte follows from the arguments. */
static inline struct tc_record made_record(unsigned int cpu, uint64_t number, uint64_t ns)
{
	return (struct tc_record){
		.tsc = ns, .id = number, .type = TC_RECORD_STAMP, .point = 1, .a = cpu, .b = ~number,
		.c = (number ^ ns) * 0x9e3779b97f4a7c15,
	};
}

#endif
