/* SPDX-License-Identifier: MIT */
/* Emptying the rings into the queue. */
#ifndef DRAIN_H
#define DRAIN_H

#include "options.h"

/* After queue_open_news(): a round ends with queue_notify(), unless the clock began it and it found nothing. */
void drain_start(int file, const struct options *options);
/* Asks for a round that begins after now. */
void drain_ask(bool last);
bool drain_answered(void);

#endif
