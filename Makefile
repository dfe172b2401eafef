# SPDX-License-Identifier: MIT

KDIR ?= /lib/modules/$(shell uname -r)/build
BUILD ?= build
BIN := .venv/bin
UNIT_TESTS := $(BIN)/pytest -m "not lab and not soak" --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: help setup demo test quick soak bench lint modules recorder deb clean

help: ## list the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile | expand -t 10

setup: ## install Debian's packages (with sudo) and .venv, for the demo
	@scripts/setup

demo: setup ## trace sockperf across the lab; leaves a run and its report in out/demo
	$(BIN)/timecapsule lab run quiet -o out/demo --force

test: lint ## lint, unit tests and lab tests
	$(UNIT_TESTS)
	$(BIN)/pytest -m "lab and not soak"

quick: ## unit tests only
	@scripts/setup --tests
	$(UNIT_TESTS)

soak: ## the long tests that have yet to pass on this commit; or PART=NAME, or PART=status
	@scripts/setup --tests
	$(BIN)/python -m tests.support.soak $(PART)

bench: ## overhead in the lab, and the speed of the recorder and the analysis; leaves out/bench.json
	@scripts/setup --bench
	$(BIN)/python -m bench

lint: ## style, types, and the modules' static checks on both of the lab's kernels
	@scripts/setup --tests
	scripts/lint

modules: ## the kernel modules for KDIR, into BUILD/modules
	$(MAKE) -f kmod/Makefile KDIR="$(KDIR)" BUILD="$(abspath $(BUILD))/modules"

recorder: ## the static recorder and probe, into BUILD/recorder
	$(MAKE) -C recorder BUILD="$(abspath $(BUILD))/recorder"

deb: ## the DKMS package, into dist
	packaging/build-deb.sh dist

clean: ## remove build and dist; runs in out stay
	rm -rf build dist
