#!/bin/sh
# A launch script as ps-lite's users write them: launch.sh SERVERS WORKERS COMMAND...
# JOINT=1 starts joint nodes in place of both roles. DMLC_NUM_WORKER, if set, may count threads.
servers=$1 workers=$2
shift 2
export DMLC_NUM_SERVER="$servers" DMLC_NUM_WORKER="${DMLC_NUM_WORKER:-$workers}" DMLC_PS_ROOT_URI=127.0.0.1
export DMLC_PS_ROOT_PORT="${DMLC_PS_ROOT_PORT:-8000}"

if [ -n "${JOINT:-}" ]; then set_of_roles="joint:$workers"; else set_of_roles="worker:$workers server:$servers"; fi
pids=
for role in $set_of_roles scheduler:1; do
	for rank in $(seq 0 $((${role#*:} - 1))); do
		DMLC_ROLE=${role%:*} DMLC_RANK=$rank "$@" &
		pids="$pids $!"
	done
done

failed=0
for pid in $pids; do
	wait "$pid" || { echo "status $?"; failed=1; }
done
exit $failed
