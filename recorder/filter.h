/* SPDX-License-Identifier: MIT */
/* pcap syntax to classic BPF that runs at the IP header. */
#ifndef FILTER_H
#define FILTER_H

#include "abi.h"

void filter_compile(const char *filter, struct tc_config *config);

#endif
