#!/bin/sh
# SPDX-License-Identifier: MIT
# Compile the modules against the headers of Debian suites, each with its own compiler, in a cached
# chroot. Needs root and mmdebstrap. Loads nothing.
#
#   compile-suites.sh [SUITE...]      bullseye, trixie and trixie-backports by default
set -eu

top=$(cd "$(dirname "$0")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/timecapsule/suites
[ $# -gt 0 ] || set -- bullseye trixie trixie-backports
mirror=${MIRROR:-http://deb.debian.org/debian}

make_root() {
	rm -rf "$2.new"
	mkdir -p "$cache"
	# Unpacked and never configured: newer headers depend on a kernel image, whose scripts must not run.
	mmdebstrap --quiet --variant=extract --aptopt="APT::Default-Release \"$1\"" \
		--include=linux-headers-amd64,make,gcc,dash,bash,coreutils,sed,grep,mawk,findutils,diffutils,base-files \
		"${1%-backports}" "$2.new" "deb $mirror ${1%-backports} main" "deb $mirror $1 main"
	ln -sf mawk "$2.new/usr/bin/awk"
	mv "$2.new" "$2"
}

status=0
for suite; do
	root=$cache/$suite
	[ -d "$root" ] || make_root "$suite" "$root"
	rm -rf "$root/timecapsule"
	mkdir -p "$root/timecapsule" "$root/tmp" "$root/proc"
	(cd "$top" && cp -r Kbuild kmod guest hypervisor "$root/timecapsule")
	headers=$(cd "$root" && echo usr/src/linux-headers-*-amd64)
	if unshare --mount-proc="$root/proc" chroot "$root" make -s -k -j2 -C /timecapsule -f kmod/Makefile \
		KDIR="/$headers" BUILD=/timecapsule/out KCFLAGS=-Werror; then
		echo "$suite: compiled against ${headers##*/}"
	else
		echo "$suite: FAILED against ${headers##*/}"
		status=1
	fi
done
exit $status
