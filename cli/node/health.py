# SPDX-License-Identifier: MIT
"""Whether a node can be traced, and what to do where it cannot."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from timecapsule.cli.node.modules import CORE, headers_mend
from timecapsule.cli.node.survey import GUEST_DRIVERS, WORK_DIRS, Facts, role_of

OLDEST_KERNEL = (5, 10)
OLDEST_RHEL_8 = 305  # the build of 4.18.0 in RHEL 8.4
OPTIONS: dict[str, tuple["Level", str]] = {
    "MODULES": ("fail", "no module can be loaded"),
    "TRACEPOINTS": ("fail", "the points need it"),
    "DYNAMIC_FTRACE": ("fail", "the points need it"),
    "KPROBES": ("fail", "the modules find functions with it"),
    "MODULE_UNLOAD": ("warn", "the modules stay until a reboot"),
    "DEBUG_INFO_BTF": (
        "warn",
        "hooks that the headers do not declare cannot be checked, and may be left out",
    ),
}

Level = Literal["ok", "warn", "fail"]


class Check(NamedTuple):
    level: Level
    topic: str
    finding: str
    mend: str = ""


FTRACE_OFF = Check(
    "fail", "ftrace", "function tracing is off, so points would be lost", "sysctl kernel.ftrace_enabled=1"
)


def is_too_old(release: str) -> bool:
    if rhel := re.match(r"4\.18\.0-(\d+).*\.el8", release):
        return int(rhel[1]) < OLDEST_RHEL_8
    return tuple(map(int, re.findall(r"\d+", release)[:2])) < OLDEST_KERNEL


def _kernel(facts: Facts) -> Iterator[Check]:
    machine = facts.text("machine")
    if machine != "x86_64":
        yield Check("fail", "architecture", f"{machine} has no TSC", "trace x86-64 nodes only")
    if is_too_old(facts.release):
        mend = "use 5.10 or later, or RHEL 8.4 or later"
        yield Check("fail", "kernel", f"Linux {facts.release} is too old for the modules", mend)
    else:
        yield Check("ok", "kernel", f"Linux {facts.release} on {machine}, as a {role_of(facts)}")
    if facts.text("ftrace") == "0":
        yield FTRACE_OFF
    if not facts.text("config"):
        yield Check(
            "warn", "options", "the kernel's configuration was not found", headers_mend(facts.release)
        )
        return
    missing = [name for name in OPTIONS if f"CONFIG_{name}=" not in facts.text("config")]
    for name in missing:
        level, effect = OPTIONS[name]
        yield Check(level, "options", f"CONFIG_{name} is off: {effect}", "use a kernel that has it")
    if not missing:
        yield Check("ok", "options", "all that the modules use are on")


def _modules(facts: Facts, given: bool) -> Iterator[Check]:
    loaded = CORE in facts.words("modules")
    elsewhere = "or build them elsewhere and give --modules"
    if loaded or given or facts.text("installed"):
        yield Check("ok", "modules", "loaded" if loaded else "given" if given else "installed")
    elif not facts.text("headers"):
        yield Check("fail", "headers", "none to build against", f"{headers_mend(facts.release)}, {elsewhere}")
    elif not facts.can_compile:
        yield Check(
            "fail", "compiler", "none to build with", f"install {facts.compiler} and make, {elsewhere}"
        )
    else:
        yield Check("ok", "headers", "the modules can be built here")
    if facts.text("modules-disabled") == "1" and not loaded:
        yield Check("fail", "modules", "loading is disabled", "reboot without kernel.modules_disabled=1")


def _lockdown(facts: Facts) -> str | None:
    match = re.search(r"\[(integrity|confidentiality)\]", facts.text("lockdown"))
    return match[1] if match else None


def _signing(facts: Facts) -> Iterator[Check]:
    causes = ["Secure Boot"] if facts.text("secure-boot") == "1" else []
    causes += [f"lockdown ({_lockdown(facts)})"] if _lockdown(facts) else []
    causes += ["module.sig_enforce"] if facts.text("signatures-enforced") == "Y" else []
    if _lockdown(facts) == "confidentiality":
        yield Check("fail", "lockdown", "it forbids tracing the kernel", "boot with lockdown=integrity")
    elif causes:
        mend = "enrol a key with `mokutil --import`, and give --sign-key and --sign-cert"
        yield Check("warn", "signing", f"{' and '.join(causes)}: only signed modules load", mend)
    else:
        yield Check("ok", "signing", "no Secure Boot or lockdown")


def _clock(facts: Facts) -> Iterator[Check]:
    lacking = [flag for flag in ("constant_tsc", "nonstop_tsc") if flag not in facts.words("cpu-flags")]
    if "tsc" not in facts.words("clocksources"):
        mend = "see `dmesg | grep -i tsc`, or pin the workload to one CPU"
        yield Check("warn", "TSC", "the kernel does not trust it, so CPUs may disagree", mend)
    elif lacking:
        mend = "give the guest the CPU feature invtsc" if facts.has_guest_driver else "boot with idle=poll"
        yield Check("warn", "TSC", f"no {' or '.join(lacking)}, so its rate may change", mend)
    else:
        yield Check("ok", "TSC", "constant, nonstop and trusted by the kernel")


def _kvm(facts: Facts) -> Iterator[Check]:
    if not facts.text("debugfs"):
        finding = "closed, so the guests' clocks are estimated, with bounds"
        mend = "mount -t debugfs none /sys/kernel/debug, as root"
        yield Check("warn", "debugfs", finding, mend)
    else:
        yield Check("ok", "debugfs", "the guests' TSC offsets can be read exactly")
    if "vhost_net" in facts.words("modules"):
        yield Check("ok", "vhost", "vhost_net is loaded")
    else:
        mend = "modprobe vhost_net, and start guests with vhost=on"
        yield Check("warn", "vhost", "not loaded, so there are no kick, worker and signal points", mend)


def _blind_paths(facts: Facts) -> Iterator[Check]:
    nics = [(domain, nic) for domain in facts.domains for nic in domain.nics if nic.blind]
    paths = [
        *((f"{nic.blind} of {domain.name}", "give the guest a virtio NIC on a tap") for domain, nic in nics),
        *((f"SR-IOV on {name}", "use a virtio NIC on a tap") for name in facts.words("sriov")),
        *((f"vDPA device {name}", "use a virtio NIC on a tap") for name in facts.words("vdpa")),
        *(
            (f"offloaded tc on {name}", f"ethtool -K {name} hw-tc-offload off")
            for name in facts.words("tc-offload")
        ),
        *(
            (f"XDP redirect on {link.name}", f"ip link set {link.name} xdp off")
            for link in facts.links.values()
            if link.xdp
        ),
    ]
    for path, mend in paths:
        yield Check("warn", "paths", f"{path}: its packets bypass this kernel's points", mend)
    if not paths:
        yield Check("ok", "paths", "no vhost-user, SR-IOV, vDPA, offloaded tc or XDP")


def _stamps(facts: Facts) -> Iterator[Check]:
    """What `hardware_stamps` would get from each NIC, by `ethtool -T`."""
    for link in (link for link in facts.links.values() if link.is_nic):
        said = facts.text(f"stamps {link.name}")
        modes, _, filters = said.partition("Transmit Timestamp Modes:")[2].partition("Receive Filter Modes:")
        gives = ["what it sends"] * ("on" in modes.split()) + ["all that it receives"] * (
            "all" in filters.split()
        )
        if not said and link.driver not in GUEST_DRIVERS:
            finding = "is not known to stamp anything; ethtool would tell"
        elif not gives or not re.search(r"(Hardware Clock|provider index): \d", said):
            finding = "stamps nothing"
        else:
            finding = f"stamps {' and '.join(gives)}{', and no more' * (len(gives) == 1)}"
        yield Check("ok", "NIC stamps", f"{link.name} ({link.driver}) {finding}")


def _room(facts: Facts) -> Iterator[Check]:
    if not facts.work_dir:
        mend = "set 'work_dir' to a folder that exists, is writable and is not mounted noexec"
        yield Check("fail", "work folder", "no program can be put in the work folder and run there", mend)
    elif facts.work_dir in WORK_DIRS[1:]:
        yield Check("ok", "work folder", f"{facts.work_dir} is used in place of {WORK_DIRS[0]}")
    if folder := facts.text("run"):
        mend = "wait for it; if its command is gone, end it with `timecapsule collect RUN`"
        yield Check("warn", "busy", f"another run is using this node, from {folder}", mend)
    elif facts.text("recording"):
        yield Check(
            "warn", "busy", "a recorder is running, and there can be only one", "wait for it, or stop it"
        )


def examine(facts: Facts, modules_given: bool = False) -> list[Check]:
    checks = [*_kernel(facts), *_modules(facts, modules_given), *_signing(facts), *_clock(facts)]
    checks += _kvm(facts) if facts.hypervisor == "kvm" else []
    checks += [*_blind_paths(facts), *_stamps(facts), *_room(facts)]
    if facts.text("user") != "0":
        checks.append(Check("warn", "user", "not root, so guests and debugfs are hidden", "run it with sudo"))
    return checks
