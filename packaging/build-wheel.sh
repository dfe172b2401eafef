#!/bin/sh
# SPDX-License-Identifier: MIT
# Build OUT/timecapsule-VERSION-py3-none-any.whl, and print its name. It is built from a fresh copy,
# since setuptools would otherwise pack whatever an earlier build left in build/.
set -eu

top=$(cd "$(dirname "$0")/.." && pwd)
out=${1:-dist}
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT

tar -cf - -C "$top" --exclude=./.* --exclude=./out --exclude=./build --exclude=./dist --exclude='*.egg-info' . |
	tar -xf - -C "$copy"
TIMECAPSULE_NEEDS_PROGRAMS=1 "${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir "$copy/dist" "$copy" >&2
mkdir -p "$out"
cp "$copy"/dist/*.whl "$out"
echo "$out/$(basename "$copy"/dist/*.whl)"
