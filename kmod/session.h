/* SPDX-License-Identifier: GPL-2.0-only */
/* Starting and stopping a recording. */
#ifndef TC_SESSION_H
#define TC_SESSION_H

#include <linux/mutex.h>

#include "abi.h"
#include "provider.h"

extern struct mutex tc_session_lock;

int tc_session_open(void);
void tc_session_close(void);
int tc_session_start(const struct tc_config *config);
void tc_session_tend(void);
long tc_session_take(struct tc_row __user *rows);
void tc_session_note_clock(const struct tc_nic_clock *reading);
void tc_session_stop(void);
bool tc_session_running(void);
void tc_session_show_hooks(struct seq_file *file);

void tc_provider_register(struct tc_provider *provider);
void tc_provider_unregister(struct tc_provider *provider);

#endif
