"""The shell script that runs the acceptance tests, under Slurm or Open MPI, and saves their logs."""

import shlex
from collections.abc import Mapping, Sequence

from rackfabric.calibration.tiers import Tiers
from rackfabric.diagnosis.commands import ON_DEVICE, arguments, program_of, repeating
from rackfabric.diagnosis.rounds import Round
from rackfabric.formats.logs.stamp import EXIT_MARK, RUN_MARK, SHEET_MARK, run_names

_USAGE = """#!/usr/bin/env bash
# Runs the acceptance tests, and saves a log of each run.
#
#   bash acceptance.sh [HOSTS [LOGS]]
#
# HOSTS is a file with one host a line, in the order of the wiring: rack by rack, or leaf by leaf. On a
# rack system, each tray is a host. Without the file, the hosts are those of the sheet's fabric, or else of
# the Slurm job. LOGS is a new folder.
# These variables change how the tests are run:
#   LAUNCHER      srun or mpirun (Open MPI). The default is srun inside a Slurm job.
#   LAUNCH_FLAGS  More flags for it, such as --mpi=pmix. Every rank must see all the GPUs of its host.
#   TESTS_DIR     The folder of all_reduce_perf and alltoall_perf, built with MPI=1, if not on the PATH.
#   TIMEOUT_S     After this many seconds a run counts as hung. The default is 600.
#   MAX_RUNS      The most runs at once. The default is 128.
set -u
"""
_FUNCTIONS = r"""
fail() { printf 'Error: %s\n' "$1" >&2; exit 2; }

one_a_line="Give a file with one host a line. For a Slurm list: scontrol show hostnames 'LIST' > hosts.txt"
if [[ -n ${1:-} ]]; then
  [[ -r $1 ]] || fail "cannot read $1. $one_a_line"
  mapfile -t hosts < <(tr -d '\r' < "$1" | awk 'NF && $1 !~ /^#/ { print $1 }')
elif (( ! ${#hosts[@]} )) && [[ -n ${SLURM_JOB_NODELIST:-} ]]; then
  mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
fi
for host in ${hosts[@]+"${hosts[@]}"}; do
  [[ $host != *[[,]* ]] || fail "$host is a list of hosts. $one_a_line"
done
(( ${#hosts[@]} == host_count )) ||
  fail "the sheet is for $host_count $host_noun, and there are ${#hosts[@]}. $one_a_line"
twice=$(printf '%s\n' "${hosts[@]}" | awk 'seen[$0]++ { print; exit }')
[[ -z $twice ]] || fail "$twice is listed twice. List each host once."
launcher=${LAUNCHER:-${SLURM_JOB_ID:+srun}}
launcher=${launcher:-mpirun}
[[ $launcher == srun || $launcher == mpirun ]] || fail "LAUNCHER must be srun or mpirun."
command -v "$launcher" > /dev/null || fail "$launcher is not on the PATH."
read -ra flags <<< "${LAUNCH_FLAGS:-}"
logs=${2:-logs-$(date +%Y%m%d-%H%M%S)}
mkdir -- "$logs" || fail "name a new folder for the logs."
scratch=$(mktemp -d)
trap 'rm -rf -- "$scratch"' EXIT
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}
unset NCCL_TESTS_SPLIT NCCL_TESTS_SPLIT_MASK NCCL_TESTS_DEVICE

# launch NAME SPLIT DEVICES GPUS: rank r runs on the r-th of GPUS, which are numbered through the cluster.
launch() {
  local name=$1 split=$2 devices=$3 gpus=($4) ranks=() gpu variable command
  for gpu in "${gpus[@]}"; do ranks+=("${hosts[host_of_gpu[gpu]]}"); done
  printf '%s\n' "${ranks[@]}" > "$scratch/$name"
  local test="$program racks=$racks split=$split $size"
  (IFS=,; printf '%s\n' "$run_mark ${test}gpus=${gpus[*]} hosts=${ranks[*]}")
  printf '%s\n' "$sheet_mark run=$name rounds=$rounds"
  (( split == 1 )) || export NCCL_TESTS_SPLIT="MOD $split"
  for variable in "${!NCCL_@}"; do printf 'export %s=%s\n' "$variable" "'${!variable}'"; done
  if [[ $launcher == srun ]]; then
    export SLURM_HOSTFILE=$scratch/$name
    command=(srun --overlap --distribution=arbitrary "--ntasks=${#gpus[@]}")
  else
    command=(mpirun -np "${#gpus[@]}" --hostfile "$scratch/$name" --map-by seq --bind-to none)
    for variable in PATH "${!LD_LIBRARY_PATH@}" "${!NCCL_@}" "${!RCCL_@}" "${!UCX_@}" "${!FI_@}"; do
      command+=(-x "$variable")
    done
  fi
  timeout -k 30 "${TIMEOUT_S:-600}" "${command[@]}" ${flags[@]+"${flags[@]}"} \
    bash -c "$on_device" rank "$devices" "${TESTS_DIR:+$TESTS_DIR/}$program" "${options[@]}"
  printf '\n%s %s\n' "$exit_mark" $?
}

run() {
  while (( $(jobs -rp | wc -l) >= ${MAX_RUNS:-128} )); do wait -n; done
  launch "$@" < /dev/null > "$logs/$1.log" 2>&1 &
}

# round NAME PROGRAM OPTION...: sets what the next runs run. A round with a new name waits for the one before.
round() {
  if [[ $1 != "${current:-}" ]]; then
    wait
    printf 'Running %s\n' "$1"
  fi
  current=$1
  program=$2
  options=("${@:3}")
  size=
  if [[ "${options[*]} " =~ -e\ ([0-9]+[KMG]?)\  ]]; then size="size=${BASH_REMATCH[1]} "; fi
}
"""


def script_text(
    rounds: Sequence[Round], tiers: Tiers, variables: Mapping[str, str], flags: Sequence[str]
) -> str:
    """Return the script. `flags` are those with which `diagnose` predicts the same cluster."""
    cluster, site = tiers.cluster, tiers.wiring.site
    settings = {
        "racks": cluster.racks,
        "host_count": len(tiers.hosts),
        "host_noun": "trays" if tiers.has_trays else "hosts",
        "run_mark": RUN_MARK,
        "exit_mark": EXIT_MARK,
        "sheet_mark": SHEET_MARK,
        "rounds": ",".join(f"{one.name}:{len(one.runs)}" for one in rounds),
        "on_device": ON_DEVICE,
        "cluster_flags": shlex.join(flags),
    }
    lines = [f"{name}={shlex.quote(str(value))}" for name, value in settings.items()]
    lines.append(f"hosts=({shlex.join(site.hosts if site else ())})")
    lines.append(f"host_of_gpu=({' '.join(map(str, tiers.hosts.of_gpu.tolist()))})")
    lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    lines.append(_FUNCTIONS)
    for one in rounds:
        program = [program_of(one.collective), *arguments(one.size_bytes, one.split)]
        lines.append(shlex.join(["round", one.stage, *program]))
        for name, gpus in zip(run_names(one.name, len(one.runs)), one.runs, strict=True):
            lists = repeating(tiers.hosts.slot[gpus].tolist()), gpus.tolist()
            lines.append(shlex.join(["run", name, str(one.split), *(" ".join(map(str, n)) for n in lists)]))
    ending = r"""printf 'Now run: rackfabric diagnose %q %s\n' "$logs" "$cluster_flags" """.strip()
    return "\n".join([_USAGE, *lines, "wait", ending, ""])
