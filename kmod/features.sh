#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-only
# Usage: features.sh features.c CC [FLAG...]. Prints a header with a define for each probe that compiles.
set -eu
source=$1
shift
errors=$(LC_ALL=C "$@" -fsyntax-only "$source" 2>&1 | grep 'error' | grep -v '^cc1:' || true)
if printf '%s' "$errors" | grep -qv '^TC_HAVE_'; then
	printf 'The kernel headers do not compile:\n%s\n' "$errors" >&2
	exit 1
fi
sed -n 's/^#line 1 "\(.*\)"$/\1/p' "$source" | while read -r name; do
	printf '%s\n' "$errors" | grep -q "^$name:" || echo "#define $name"
done
