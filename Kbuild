# SPDX-License-Identifier: GPL-2.0-only

obj-m := timecapsule.o timecapsule_guest.o
obj-$(if $(CONFIG_KVM),m) += timecapsule_kvm.o
obj-$(if $(CONFIG_XEN_NETDEV_BACKEND),m) += timecapsule_xen.o

timecapsule-y := kmod/unit.o
timecapsule_guest-y := guest/frontend.o
timecapsule_kvm-y := hypervisor/kvm/unit.o
timecapsule_xen-y := hypervisor/xen/netback.o
tc-units := $(timecapsule-y) $(timecapsule_guest-y) $(timecapsule_kvm-y) $(timecapsule_xen-y)

ccflags-y := -I$(src)/kmod -I$(obj)
# Takes unlikely() at its word, so that a hook saves no registers for the sake of its rare paths.
ccflags-y += $(call cc-option,--param=builtin-expect-probability=100)
# Hooks call this code, so it must not be hooked in turn. That also saves a no-op in each function.
ccflags-remove-y := $(CC_FLAGS_FTRACE)
# The same before Linux 5.9.
$(foreach unit,$(tc-units),$(eval CFLAGS_REMOVE_$(unit) := $(CC_FLAGS_FTRACE)))

$(addprefix $(obj)/, $(tc-units)): $(obj)/tc_features.h

# With macros untracked, gcc 10 takes their one line for misleading indentation.
quiet_cmd_features = PROBE   $@
      cmd_features = $(CONFIG_SHELL) $(src)/kmod/features.sh $(src) $(CC) $(NOSTDINC_FLAGS) $(LINUXINCLUDE) \
	-include $(srctree)/include/linux/compiler_types.h $(KBUILD_CPPFLAGS) $(KBUILD_CFLAGS) \
	-Werror=incompatible-pointer-types -Werror=int-conversion \
	$(call cc-option,-ftrack-macro-expansion=0) $(call cc-option,-ferror-limit=0) \
	$(call cc-disable-warning,misleading-indentation) \
	-DMODULE -DKBUILD_MODNAME='"features"' > $@

$(obj)/tc_features.h: $(wildcard $(src)/kmod/features.sh $(src)/kmod/*.c $(src)/guest/*.c $(src)/hypervisor/*/*.c) FORCE
	$(call if_changed,features)

targets += tc_features.h
