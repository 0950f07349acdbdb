#!/bin/bash
# A job with dedicated servers under Slurm. Every task of the allocation is a worker, and each of the first SERVERS
# nodes also runs a server. With no servers you need none of this: `srun COMMAND` is a whole job.
#
#   sbatch --nodes 4 --ntasks-per-node 8 --export ALL,SERVERS=2 slurm.sbatch tillite-train --idx /data/fashion
#
# Set TILLITE_CHECKPOINT_DIR to a folder that all nodes share, and the job saves itself two minutes before its time
# limit. Submit it again to resume. Other TILLITE_* variables reach every process too.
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
TILLITE_TOKEN=${TILLITE_TOKEN:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')}
export TILLITE_TOKEN

# Only server 0, which is on this node, gets the signal: it needs the workers alive to reach a step at which to save.
pid_file=$(mktemp)
trap 'rm -f "$pid_file"' EXIT
trap '[[ ! -s $pid_file ]] || kill -TERM "$(<"$pid_file")"' USR1

# shellcheck disable=SC2016 # The task's own shell expands these.
srun --overlap --job-name tillite-server --nodes "$servers" --ntasks "$servers" --ntasks-per-node 1 \
	--nodelist "$(IFS=, && echo "${nodes[*]:0:servers}")" --cpus-per-task "${TILLITE_LCORES:-1}" \
	sh -c '[ "$SLURM_PROCID" != 0 ] || echo $$ >"$0"; exec tillite-server' "$pid_file" &
server_step=$!
srun --overlap --kill-on-bad-exit --job-name tillite-worker "$@" &
worker_step=$!

# A trapped signal also ends a wait, so it is repeated.
finish() {
	while kill -0 "$1" 2>/dev/null; do
		wait "$1" || true
	done
	wait "$1"
}
finish "$worker_step"
finish "$server_step"
