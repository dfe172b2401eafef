# SPDX-License-Identifier: MIT
# shellcheck shell=sh
# Jobs and undo steps on a node. Sourced with the run's own folder as the working directory:
#   jobs/NAME.{sh,pid,status}   a job is a process group that outlives the connection that started it
#   undo/NAME                   scripts that put the node back, run in reverse order of name
#   events                      a line for each job that ended by itself; the controller follows this file
#   out/                        all that is collected
# Built-ins are preferred, since a slow node is slow to fork.

fail() {
	printf '%s\n' "$*" >&2
	exit 1
}

# start_job NAME SCRIPT: its output goes to out/NAME.txt.
start_job() {
	printf '%s\n' "$2" >"jobs/$1.sh"
	if [ -e "jobs/$1.status" ] || [ -e "jobs/$1.stopped" ]; then rm -f "jobs/$1.status" "jobs/$1.stopped"; fi
	: >"out/$1.txt"
	# shellcheck disable=SC2016
	setsid sh -c 'trap : INT TERM USR1; sh "jobs/$0.sh"; s=$?
		[ -e "jobs/$0.stopped" ] || echo "exit $0 $s" >>events
		echo $s >"jobs/$0.status"' "$1" </dev/null >>"out/$1.txt" 2>&1 &
	echo $! >"jobs/$1.pid"
}

# The file exists a moment before the status is in it.
job_ended() {
	[ -s "jobs/$1.status" ]
}

# signal_job NAME SIGNAL
signal_job() {
	[ -e "jobs/$1.pid" ] || return 0
	read -r pid <"jobs/$1.pid"
	# Once a job has ended, its number may have gone to somebody else's process.
	if job_ended "$1" && [ -e "/proc/$pid" ]; then
		case $(tr -d '\0' 2>/dev/null <"/proc/$pid/cmdline") in
		'' | *jobs/*.stopped*) ;;
		*) return 0 ;;
		esac
	fi
	kill "-$2" "-$pid" 2>/dev/null || :
}

# within TENTHS COMMAND...: wait until the command succeeds.
within() {
	tenths=$1
	shift
	until "$@"; do
		[ $((tenths -= 1)) -gt 0 ] || return 1
		sleep 0.1
	done
}

# stop_job NAME [SIGNAL [TENTHS]]: ask, wait, then kill whatever is left of its group.
stop_job() {
	[ -e "jobs/$1.pid" ] || return 0
	: >"jobs/$1.stopped"
	signal_job "$1" "${2:-TERM}"
	within "${3:-50}" job_ended "$1" || :
	signal_job "$1" KILL
	rm -f "jobs/$1.pid"
}

ready_or_ended() {
	job_ended "$awaited" || "$@"
}

# await_job NAME COMMAND...: wait until the command says that the job is ready.
await_job() {
	awaited=$1
	shift
	within 600 ready_or_ended "$@" || fail "$awaited did not get ready in a minute: $(tail -n 1 "out/$awaited.txt")"
	if job_ended "$awaited"; then fail "$awaited did not start: $(grep . "out/$awaited.txt" | tail -n 1)"; fi
}

# is_recording NAME: whether that job's recorder has said so.
is_recording() {
	while read -r line; do
		[ "$line" != recording ] || return 0
	done <"out/$1.txt"
	return 1
}

# listening tcp|udp|any PORT
listening() {
	case $1 in
	tcp) set -- 0A "$2" /proc/net/tcp /proc/net/tcp6 ;;
	udp) set -- 07 "$2" /proc/net/udp /proc/net/udp6 ;;
	*) set -- '0[7A]' "$2" /proc/net/tcp /proc/net/tcp6 /proc/net/udp /proc/net/udp6 ;;
	esac
	pattern=":$(printf %04X "$2") 0*:0000 $1"
	shift 2
	grep -qs "$pattern" "$@"
}

# undo NAME: run that step, once.
undo() {
	[ -e "undo/$1" ] || return 0
	mv "undo/$1" undoing
	sh undoing >undone 2>&1 </dev/null || echo "could not undo $1: $(tail -n 1 undone)"
}

# Marks the node as this run's, until all else is undone. A mark whose run is gone does not count.
claim_node() {
	mark=/run/timecapsule.run
	if [ -L $mark ] && [ ! -e $mark/jobs.sh ]; then rm -f $mark; fi
	ln -sT "$PWD" $mark 2>/dev/null || fail "another run has just begun here; wait for it"
	echo "rm $mark" >undo/0-claim
}

# put_back [PATTERN]: end all jobs, and undo the steps so named. Prints a line for each that fails.
# shellcheck disable=SC2120
put_back() {
	for file in jobs/*.pid; do
		file=${file#jobs/}
		stop_job "${file%.pid}"
	done
	steps=
	for file in undo/${1:-*}; do steps="${file#undo/} $steps"; done
	for step in $steps; do undo "$step"; done
}

# Make ready for another run. The steps whose names begin with 0 keep the node ours and its modules loaded.
start_over() {
	put_back '[!0]*'
	# The controller follows this file, and would not find a new one.
	: >out/recorder.txt
	set -- jobs/* outlive
	for file in out/*; do [ "$file" = out/recorder.txt ] || set -- "$@" "$file"; done
	rm -rf "$@"
}

# The controller is gone: put the node back, and leave nothing but the captures and the workload's output.
abandon() {
	mkdir abandoned 2>/dev/null || return 0
	# The benchmarks print their results when interrupted.
	if grep -qsE '^exec (sockperf|netperf|ping) ' jobs/client.sh; then stop_job client INT; else stop_job client; fi
	stop_job recorder TERM 1200
	put_back
	set -- out/*.tcap
	if [ -e "$1" ] || [ -e out/client.txt ]; then
		find . -mindepth 1 -maxdepth 1 ! -name out -exec rm -rf {} +
	else
		rm -rf "$PWD"
	fi
}
