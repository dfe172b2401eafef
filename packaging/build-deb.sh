#!/bin/sh
# SPDX-License-Identifier: MIT
# Build OUT/timecapsule-dkms_VERSION_amd64.deb, and print its name. Needs no root.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
out=${1:-dist}
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT

umask 022
chmod 755 "$root"
version=$("$here/stage.sh" "$root")
mkdir -p "$root/DEBIAN" "$out"

cat >"$root/DEBIAN/control" <<CONTROL
Package: timecapsule-dkms
Version: $version
Architecture: amd64
Section: kernel
Priority: optional
Maintainer: ${DEBFULLNAME:-Time Capsule} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk "$root/usr" | cut -f1)
Depends: dkms
Recommends: linux-headers-amd64 | linux-headers-generic
Description: in-band packet latency tracer for virtualized hosts
 The sources of Time Capsule's kernel modules, which DKMS builds for each
 installed kernel, and its static recorder. Nothing is loaded on installing.
CONTROL

cat >"$root/DEBIAN/postinst" <<SCRIPT
#!/bin/sh
set -e
[ "\$1" != configure ] || /usr/lib/dkms/common.postinst timecapsule $version /usr/share/timecapsule-dkms "" "\${2:-}"
SCRIPT

cat >"$root/DEBIAN/prerm" <<SCRIPT
#!/bin/sh
set -e
[ -z "\$(dkms status -m timecapsule -v $version)" ] || dkms remove -m timecapsule -v $version --all
SCRIPT
chmod 755 "$root/DEBIAN/postinst" "$root/DEBIAN/prerm"

package=$out/timecapsule-dkms_${version}_amd64.deb
dpkg-deb --root-owner-group -Zgzip --build "$root" "$package" >&2
echo "$package"
