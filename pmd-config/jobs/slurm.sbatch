#!/bin/bash
# A job with dedicated servers under Slurm. Every task of the allocation is a worker. The first node also runs the
# scheduler, and each of the last SERVERS nodes a server. With no servers, `srun COMMAND` is a whole job without this.
#
#   sbatch --nodes 4 --ntasks-per-node 8 --export ALL,SERVERS=2 slurm.sbatch tillite-train --idx /data/fashion
#
# Set TILLITE_CHECKPOINT_DIR to a folder that all nodes share, and the job saves itself two minutes before its time
# limit. Submit it again to resume. Other TILLITE_* variables reach every process too.
#
# With TILLITE_REPLICAS=2 and two servers or more, training goes on when a server or the scheduler is killed, and that
# process is started again. Leave the first node without a server. A failed node still ends the job, as it has workers.
#
#SBATCH --job-name=tillite
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@120
set -euo pipefail

if (($# == 0)); then
	echo "usage: sbatch slurm.sbatch COMMAND [ARGUMENT...]" >&2
	exit 2
fi

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
servers=${SERVERS:-1}
if ! [[ $servers =~ ^[1-9][0-9]*$ ]] || ((servers > ${#nodes[@]})); then
	echo "SERVERS is \"$servers\"; it must be from 1 to the job's ${#nodes[@]} nodes" >&2
	exit 2
fi

export TILLITE_SERVERS=$servers
export TILLITE_WORKERS=${SLURM_NTASKS:?give sbatch --ntasks or --ntasks-per-node}
export TILLITE_SCHEDULER=${nodes[0]}:$((20000 + SLURM_JOB_ID % 9000))
export TILLITE_SCHEDULER_PROCESS=on
TILLITE_TOKEN=${TILLITE_TOKEN:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')}
export TILLITE_TOKEN

# Runs tillite-server with the given flags, and writes its pid to a file. In a job with replicas, it is started again if
# a signal kills it, or if the job has gone on without it: a scheduler then exits with 75, and a server with any error.
serve() {
	local pid_file=$1 status
	shift
	while :; do
		tillite-server "$@" &
		echo $! >"$pid_file"
		wait $! && return 0
		status=$?
		((${TILLITE_REPLICAS:-1} > 1 && (status > 128 || status == 75 || $# == 0))) || return "$status"
		sleep 1
	done
}

# Only the scheduler gets the signal: it needs the workers alive to reach a step at which to save.
pid_file=$(mktemp)
trap 'rm -f "$pid_file"' EXIT
trap '[[ ! -s $pid_file ]] || kill -TERM "$(<"$pid_file")"' USR1
serve "$pid_file" --scheduler-only &
scheduler=$!

# Slurm's rank and count go to each process as settings, which a job with a scheduler process needs.
# shellcheck disable=SC2016 # The task's own shell expands these.
as_rank='export TILLITE_RANK=$SLURM_PROCID'
srun --overlap --job-name tillite-server --nodes "$servers" --ntasks "$servers" --ntasks-per-node 1 \
	--nodelist "$(IFS=, && echo "${nodes[*]: -servers}")" --cpus-per-task "${TILLITE_LCORES:-1}" \
	bash -c "$(declare -f serve); $as_rank; serve /dev/null" &
server_step=$!
srun --overlap --kill-on-bad-exit --job-name tillite-worker bash -c "$as_rank"'; exec "$@"' worker "$@" &
worker_step=$!

# A trapped signal also ends a wait, so it is repeated.
finish() {
	while kill -0 "$1" 2>/dev/null; do
		wait "$1" || true
	done
	wait "$1"
}
finish "$worker_step"
finish "$scheduler"
# With replicas a server may have been started again too late, and would wait in vain. Slurm ends it with this script.
((${TILLITE_REPLICAS:-1} > 1)) || finish "$server_step"
