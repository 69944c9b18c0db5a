#!/usr/bin/env bash
# tpu_pod.sh runs this script on each worker, in the project's folder. It installs the library that it is part of,
# mounts the bucket, and joins the job.
# usage: tpu_worker.sh [--dry-run] gs://BUCKET/RUN SETUP_SCRIPT_OR_NOTHING COMMAND [FLAG ...]
#
# The job runs in the background, once per worker, and outlives the ssh connection. When gcloud reconnects and runs this
# script again, the script only follows the job's log, and exits with the job's status.
set -euo pipefail

dry_run=false
if [[ $1 == --dry-run ]]; then
  dry_run=true
  shift
fi
path=${1#gs://} setup=$2
shift 2
library=$(dirname "$0")/../..
mount=$HOME/bucket venv=$HOME/venv job=$HOME/${HRL_JAX_JOB:-job}

# shellcheck source-path=SCRIPTDIR source=dry_run.sh
source "$(dirname "$0")/dry_run.sh"

install_gcsfuse() {
  local key=/usr/share/keyrings/cloud.google.asc apt=https://packages.cloud.google.com/apt release
  release=$(grep -s '^VERSION_CODENAME=' /etc/os-release || true)
  run sudo curl --fail --silent --show-error --location --output "$key" "$apt/doc/apt-key.gpg"
  run sudo tee /etc/apt/sources.list.d/gcsfuse.list <<<"deb [signed-by=$key] $apt gcsfuse-${release#*=} main"
  run sudo apt-get update --quiet
  run sudo apt-get install --quiet --yes -o DPkg::Lock::Timeout=600 gcsfuse # a new VM may still be upgrading itself
}

work() {
  $dry_run || flock --nonblock 8 || { echo "hrl-jax: an earlier job is still running on this slice" && return 1; }
  if ! $dry_run && [[ -f $job.env ]]; then
    while IFS= read -r line || [[ -n $line ]]; do # the values stay text
      [[ ! $line =~ ^[A-Za-z_][A-Za-z0-9_]*= ]] || export "${line?}"
    done <"$job.env"
  fi
  [[ -z $setup ]] || run bash "$setup"
  if $dry_run || [[ $(gcsfuse --help 2>&1) != *enable-streaming-writes* ]]; then # it is missing or too old
    install_gcsfuse
  fi
  run python3 -m pip install --quiet --user uv # uv supplies Python 3.12, as the VM's Python may be too old
  run python3 -m uv venv --quiet --clear --python=3.12 "$venv"
  run python3 -m uv pip install --quiet "--python=$venv" "${library}[tpu]"
  [[ ! -f requirements.txt ]] || run python3 -m uv pip install --quiet "--python=$venv" --requirement=requirements.txt
  if grep -qs " $mount " /proc/mounts; then run fusermount -u "$mount"; fi # an earlier job's bucket
  run mkdir -p "$mount"
  # Metadata caching is off, so that each worker sees at once what another has written. Streaming writes are off, since
  # with them fsync uploads nothing, and TensorBoard's open file would reach the bucket only when the run ends.
  run gcsfuse --metadata-cache-ttl-secs=0 --metadata-cache-negative-ttl-secs=0 --enable-streaming-writes=false \
    "${path%%/*}" "$mount" 8>&-

  export HF_TOKEN_PATH=$HOME/.hf_token PYTHONUNBUFFERED=1
  export JAX_COMPILATION_CACHE_DIR=$mount/hrl_jax_compiled # written by the first worker; it outlives the slice
  # Without this, the results of eval would be deleted with the slice.
  [[ $1 != eval ]] || set -- eval "--output=$mount/${path#*/}-eval/${job##*/}" "${@:2}"
  [[ $1 == bench ]] && where=output || where=workdir
  run "$venv/bin/hrl-jax" "$@" --distributed "--$where=$mount/${path#*/}"
}

if $dry_run; then
  work "$@"
  exit
fi

# The background shell holds the lock until the job ends. Its children must not inherit it, since gcsfuse never exits.
shown=20 # for tail: after a reconnection, show only the latest lines
exec 9>"$job.lock"
if flock --nonblock 9 && [[ ! -e $job.log ]]; then
  shown=+1
  : >"$job.log"
  (
    trap '' HUP
    trap 'echo $? >"$job.status"' EXIT
    (work "$@") 9>&- 8>"$HOME/hrl_jax.lock"
  ) </dev/null >>"$job.log" 2>&1 &
fi
exec 9>&-
flock "$job.lock" true &
tail "--lines=$shown" --follow --sleep-interval=0.2 "--pid=$!" "$job.log"
exit "$(cat "$job.status" || echo 1)"
