#!/usr/bin/env bash
# limited.sh SECONDS COMMAND...: runs the command for at most that long, and leaves none of its
# processes behind. The status is the command's, or 137 if time ran out.
set -u

# timeout leads a process group of its own, which holds all that the command starts.
timeout --signal=KILL "$@" &
group=$!
trap 'kill -KILL -- "-$group" 2>/dev/null' EXIT
wait "$group"
