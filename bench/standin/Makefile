# SPDX-License-Identifier: MIT
# make -C bench/standin BUILD=DIR leaves DIR/standin and DIR/readback, built as the recorder is.

BUILD ?= ../../build/standin
CFLAGS ?= -O2 -Wall -Wextra
RECORDER = ../../recorder
LINK = $(CC) $(CFLAGS) -D_GNU_SOURCE -static -iquote ../../kmod -iquote $(RECORDER)
SOURCES = $(wildcard *.[ch] $(RECORDER)/*.[ch]) ../../kmod/abi.h ../../kmod/points.h
WRAPPED = glob open mmap ioctl poll read_file rings_close

.PHONY: all
all: $(BUILD)/standin $(BUILD)/readback

$(BUILD)/standin: $(SOURCES)
	@mkdir -p "$(BUILD)"
	$(LINK) -Dmain=recorder_main -c -o "$(BUILD)/main.o" $(RECORDER)/main.c
	$(LINK) -pthread $(WRAPPED:%=-Wl,--wrap=%) -o "$@" standin.c kernel.c "$(BUILD)/main.o" \
		$(filter-out %/main.c,$(wildcard $(RECORDER)/*.c)) -lpcap -lxxhash

$(BUILD)/readback: $(SOURCES)
	@mkdir -p "$(BUILD)"
	$(LINK) -o "$@" readback.c $(RECORDER)/util.c -lxxhash
