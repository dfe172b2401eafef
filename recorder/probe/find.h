/* SPDX-License-Identifier: MIT */
#ifndef FIND_H
#define FIND_H

/* The arguments are DEVICE MAC, and then FIRST-ADDRESS COUNT for each range. Returns the exit status. */
int find_guest(int argc, char **argv);

#endif
