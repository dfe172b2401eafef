/* SPDX-License-Identifier: GPL-2.0-only */
/* /proc/timecapsule. */
#ifndef TC_PROC_H
#define TC_PROC_H

int tc_proc_init(void);
void tc_proc_uninit(void);

#endif
