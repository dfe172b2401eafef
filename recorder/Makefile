# SPDX-License-Identifier: MIT
# make -C recorder [BUILD=DIR] leaves the static DIR/timecapsule-recorder and DIR/timecapsule-probe.
# The recorder needs libpcap-dev and libxxhash-dev.

BUILD ?= ../build/recorder
CFLAGS ?= -O2 -Wall -Wextra
LINK = $(CC) $(CFLAGS) -D_GNU_SOURCE -static -s

.PHONY: all
all: $(BUILD)/timecapsule-recorder $(BUILD)/timecapsule-probe

# libpcap refers to glibc's name look-ups, about which a static link warns at length.
$(BUILD)/timecapsule-recorder: $(wildcard *.[ch]) ../kmod/abi.h ../kmod/points.h
	@mkdir -p "$(BUILD)"
	$(LINK) -iquote ../kmod -pthread -o "$@" $(wildcard *.c) \
		-lpcap -lxxhash 2> "$(BUILD)/cc.log" || { cat "$(BUILD)/cc.log" >&2; exit 1; }
	@grep -v -e 'statically linked applications' -e 'libpcap.a.*in function' "$(BUILD)/cc.log" >&2 || true

$(BUILD)/timecapsule-probe: $(wildcard probe/*.[ch])
	@mkdir -p "$(BUILD)"
	$(LINK) -o "$@" $(wildcard probe/*.c)
