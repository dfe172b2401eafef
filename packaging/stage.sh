#!/bin/sh
# SPDX-License-Identifier: MIT
# Lay out the files of the DKMS package under ROOT, for both the deb and the RPM. Prints the version.
# RECORDER names a recorder that was built elsewhere.
set -eu

root=${1:?usage: stage.sh ROOT}
top=$(cd "$(dirname "$0")/.." && pwd)
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$top/pyproject.toml")
sources=$root/usr/src/timecapsule-$version
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

umask 022
mkdir -p "$sources" "$root/usr/bin" "$root/usr/share/doc/timecapsule-dkms"
(cd "$top" && find Kbuild kmod guest hypervisor -type f ! -name '*.mod.c' \
	\( -name '*.[ch]' -o -name '*.sh' -o -name Kbuild -o -name Makefile \) | tar -cf - -T -) |
	tar -xf - --no-same-owner --no-same-permissions -C "$sources"
sed "s/@VERSION@/$version/" "$top/packaging/dkms.conf" >"$sources/dkms.conf"

if [ -n "${RECORDER:-}" ]; then
	cp "$RECORDER" "$build/timecapsule-recorder"
fi
make -s -C "$top/recorder" BUILD="$build" ${RECORDER:+"$build/timecapsule-probe"} >&2
install -s "$build/timecapsule-recorder" "$build/timecapsule-probe" "$root/usr/bin"
install -m 644 "$top/docs/recorder.md" "$top/docs/install.md" "$root/usr/share/doc/timecapsule-dkms"
echo "$version"
