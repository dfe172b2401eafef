# SPDX-License-Identifier: GPL-2.0-only
# Builds all the modules, and leaves the source tree clean:
#   make -f kmod/Makefile [KDIR=/lib/modules/RELEASE/build] [BUILD=build/modules]
# Older kernels build only beside the source, so BUILD gets a copy of it.
# The modules need no BTF of their own, so the build needs no pahole.

SOURCE := $(abspath $(dir $(lastword $(MAKEFILE_LIST)))..)
KDIR ?= /lib/modules/$(shell uname -r)/build
BUILD ?= build/modules

.PHONY: modules
modules:
	@test -f "$(KDIR)/Makefile" || { echo "$(KDIR): no kernel headers here; install them, or set KDIR" >&2; exit 1; }
	@mkdir -p "$(BUILD)"
	@cd "$(SOURCE)" && cp -pRL --parents Kbuild kmod/*.[ch] kmod/features.sh guest/*.c hypervisor/*/*.[ch] "$(abspath $(BUILD))"
	$(MAKE) -C "$(KDIR)" M="$(abspath $(BUILD))" CONFIG_DEBUG_INFO_BTF_MODULES= modules
