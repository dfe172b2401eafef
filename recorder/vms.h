/* SPDX-License-Identifier: MIT */
/* The KVM guests of this host: their taps, and the offsets that make their clocks exact. */
#ifndef VMS_H
#define VMS_H

#include <stdio.h>

void vms_json(FILE *out);

#endif
