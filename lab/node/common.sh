# SPDX-License-Identifier: MIT
# shellcheck shell=dash disable=SC2034
#
# Sourced by the scripts that run on nodes. The numbering is that of Node in config.py.

export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/usr/lib/xen-4.17/bin:/usr/lib/xen-4.20/bin

# Sets slot (0 for a host) and number (the end of its addresses) for the node named $1.
locate() {
	case $1 in
	host-[ab]) slot=0 ;;
	guest-[ab]) slot=1 ;;
	guest-[ab][23]) slot=${1#guest-?} ;;
	*) echo "$1: the lab has no such node" >&2 && exit 2 ;;
	esac
	case $1 in
	*-a*) number=$((10 * slot + 1)) ;;
	*) number=$((10 * slot + 2)) ;;
	esac
}

# The address of network $1 (0 and 1 are traced, 8 is libvirt's NAT, 9 is management) on the node last located.
mac() {
	printf '52:54:00:00:%02d:%02d' "$1" "$number"
}
