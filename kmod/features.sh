#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-only
# Usage: features.sh SOURCES CC [FLAG...]
#
# Prints a header. It defines each probe of features.c that compiles, and TC_DECLARED, which lists the
# hooks that the kernel's headers declare with the arguments that they expect.
set -eu
top=$1
shift

# A probe for each hook: a call with the arguments that it takes. See hook.h.
calls() {
	sed -nE 's/.*TC_(TRACEPOINT|FUNCTION|FINE)\("([^"]*)", "([^"]*)".*/\1 \2 \3/p' \
		"$top"/kmod/*.c "$top"/guest/*.c "$top"/hypervisor/*/*.c | sort -u | awk '$3 != "-" {
		arguments = ""
		for (n = split($3, takes, ","); n; n--) {
			type = takes[n]
			sub(/^~/, "", type)
			if (type !~ /^(char|void)$/)
				type = "struct " type
			argument = takes[n] == "_" ? "0" : takes[n] == "number" ? "1" : "(" type " *)8"
			arguments = argument (arguments == "" ? "" : ", " arguments)
		}
		printf "#line 1 \"TC_HOOK %s(%s)\"\n", $2, $3
		printf "void tc_call%d(void); void tc_call%d(void) ", NR, NR
		printf "{ (void)(&%s%s)(%s); }\n", $1 == "TRACEPOINT" ? "trace_" : "", $2, arguments
	}'
}

probes=$(cat "$top/kmod/features.c" && calls)
# GCC checks the arguments that it was given before it asks for more. Clang words this otherwise, and does not.
errors=$(printf '%s\n' "$probes" | LC_ALL=C "$@" -fsyntax-only -x c - 2>&1 | grep -E 'error(:| )' |
	grep -vE "^cc1:|too few arguments to function '|errors? generated|^ " || true)
if printf '%s' "$errors" | grep -qv '^TC_H'; then
	printf '%s\n' "$errors" | grep '#error' >&2 ||
		printf 'The kernel headers do not compile:\n%s\n' "$(printf '%s\n' "$errors" | grep -v '^TC_H')" >&2
	exit 1
fi
printf '%s\n' "$errors" "$probes" | awk '
	/^TC_H/ { sub(/:.*/, ""); failed[$0] = 1 }
	/^#line 1 "TC_H/ {
		split($0, quoted, "\"")
		if (quoted[2] in failed)
			next
		if (sub(/^TC_HOOK/, "", quoted[2]))
			declared = declared quoted[2]
		else
			print "#define " quoted[2]
	}
	END { print "#define TC_DECLARED \"" declared "\"" }'
