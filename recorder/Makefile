# SPDX-License-Identifier: MIT
# make -C recorder [BUILD=DIR] leaves the static DIR/timecapsule-recorder.
# Needs libpcap-dev, libbpf-dev, libelf-dev, zlib1g-dev and libxxhash-dev.

BUILD ?= ../build/recorder
CFLAGS ?= -O2 -Wall -Wextra

# libpcap refers to glibc's name look-ups, about which a static link warns at length.
$(BUILD)/timecapsule-recorder: $(wildcard *.[ch]) ../kmod/abi.h ../kmod/points.h
	@mkdir -p "$(BUILD)"
	$(CC) $(CFLAGS) -D_GNU_SOURCE -iquote ../kmod -pthread -static -s -o "$@" $(wildcard *.c) \
		-lpcap -lbpf -lelf -lz -lxxhash 2> "$(BUILD)/cc.log" || { cat "$(BUILD)/cc.log" >&2; exit 1; }
	@grep -v -e 'statically linked applications' -e 'libpcap.a.*in function' "$(BUILD)/cc.log" >&2 || true
