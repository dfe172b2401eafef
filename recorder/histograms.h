/* SPDX-License-Identifier: MIT */
/* For a recording that is always on: the sum of the CPUs' histograms, since it was last written. */
#ifndef HISTOGRAMS_H
#define HISTOGRAMS_H

#include <stdbool.h>
#include <stdio.h>

/* Keeps the kernel's counts from overflowing. Call it at least once a minute. */
void histograms_tend(void);
/* Begins the sum anew. True if it had a device that has come since the last status_read(). */
bool histograms_json(FILE *out);

#endif
