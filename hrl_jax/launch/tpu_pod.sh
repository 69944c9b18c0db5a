#!/usr/bin/env bash
# The gcloud commands of `hrl-jax launch tpu`, whose --help lists the options. --archive is the packed project.
# A slice that this script creates is replaced after a pre-emption, and is deleted when the command ends.
set -euo pipefail

fail() {
  echo "hrl-jax: $1" >&2
  exit 1
}

dry_run=false name='' zone='' type='' runtime='' folder='' restarts=20 setup='' token_file=''
capacity=spot archive='' env_file='' tpu_vm=(gcloud compute tpus tpu-vm) for_all=() for_ssh=() for_create=()
while [[ $# -gt 0 && $1 != -- ]]; do
  case $1 in
    --dry-run) dry_run=true ;;
    --name=*) name=${1#*=} ;;
    --zone=*) zone=${1#*=} ;;
    --type=*) type=${1#*=} ;;
    --runtime=*) runtime=${1#*=} ;;
    --folder=*) folder=${1#*=} ;;
    --restarts=*) restarts=${1#*=} ;;
    --setup=*) setup=${1#*=} ;;
    --token-file=*) token_file=${1#*=} ;;
    --capacity=*) capacity=${1#*=} ;;
    --env-file=*) env_file=${1#*=} ;;
    --archive=*) archive=${1#*=} ;;
    --project=* | --account=* | --configuration=* | --billing-project=* | --impersonate-service-account=* | --verbosity=*)
      for_all+=("$1")
      ;;
    --internal-ip | --ssh-key-file=* | --strict-host-key-checking=*) for_ssh+=("$1") ;;
    --tunnel-through-iap) for_ssh+=("$1") tpu_vm=(gcloud alpha compute tpus tpu-vm) ;;
    --spot | --reserved) capacity=${1#--} ;;
    --config*) fail "$1 belongs to the hrl-jax command, which goes after --" ;;
    --*) for_create+=("$1") ;;
    *) fail "there is no option $1. Write options as --name=value, and the hrl-jax command after --" ;;
  esac
  shift
done
shift
[[ -n $name && -n $zone ]] || fail "--name and --zone are required"
case $capacity in
  spot | reserved) for_create+=("--$capacity") ;;
  on-demand) ;;
  existing) [[ ${#for_create[@]} == 0 ]] || fail "${for_create[0]} would go unused, as no slice is created" ;;
  *) fail "--capacity must be spot, on-demand, reserved or existing" ;;
esac
[[ $capacity == existing || (-n $type && -n $runtime) ]] || fail "--type and --runtime are required to create a slice"
for_all+=("--zone=$zone")
for_ssh+=("${for_all[@]}" --worker=all)
[[ $folder == gs://?*/?* ]] || fail "--folder must be gs://BUCKET/FOLDER"
[[ -z $token_file || -f $token_file ]] || fail "there is no file $token_file"

# shellcheck source-path=SCRIPTDIR source=dry_run.sh
source "$(dirname "$0")/dry_run.sh"

queue=(gcloud compute tpus queued-resources)
state() {
  if $dry_run; then echo ACTIVE; else "${queue[@]}" describe "$name" "${for_all[@]}" '--format=value(state.state)'; fi
}
delete() { run "${queue[@]}" delete "$name" "${for_all[@]}" --force --quiet; }
copy() { run "${tpu_vm[@]}" scp "$1" "$name:$2" "${for_ssh[@]}"; }

# Waits for the slice, copies the code to it and runs the command. Fails if the command fails or the slice is lost.
attempt() {
  while [[ $capacity != existing ]]; do
    case $(state || true) in
      ACTIVE) break ;;
      FAILED | SUSPENDING | SUSPENDED) return 1 ;;
    esac
    sleep 30
  done
  copy "$archive" "$job.tar.gz" || return
  [[ -z $token_file ]] || copy "$token_file" .hf_token || return
  [[ -z $env_file ]] || copy "$env_file" "$job.env" || return
  # gcloud repeats the command after a dropped connection, so the command must leave a running job's files alone.
  local unpack="test -d $job || { mkdir -p $job.draft && tar -xzf $job.tar.gz -C $job.draft && mv $job.draft $job; }"
  run "${tpu_vm[@]}" ssh "$name" "${for_ssh[@]}" \
    "--command=$unpack && cd $job && HRL_JAX_JOB=$job bash .hrl_jax/hrl_jax/launch/tpu_worker.sh $remote" || return
  if $dry_run; then bash "$(dirname "$0")/tpu_worker.sh" --dry-run "$folder" "$setup" "$@"; fi
}

remote=$(printf '%q ' "$folder" "$setup" "$@")
job=hrl_jax-$(date +%Y%m%d-%H%M%S) # an existing slice keeps the files of earlier jobs
if [[ $capacity == existing ]]; then
  attempt "$@"
  exit
fi

ours=false # whether this script created the slice; it never deletes another slice of the same name
trap 'if $ours; then delete; fi' EXIT
for ((restart = 0; restart <= restarts; restart++)); do
  run "${queue[@]}" create "$name" "--node-id=$name" "${for_all[@]}" "--accelerator-type=$type" \
    "--runtime-version=$runtime" ${for_create[@]+"${for_create[@]}"}
  ours=true
  if attempt "$@"; then exit; fi
  sleep 120 # the state of a pre-empted slice takes a while to change
  [[ $(state || true) != ACTIVE ]] || fail "the command failed on a healthy slice. Its messages are above"
  echo "hrl-jax: the slice was lost" >&2
  delete
  ours=false
done
fail "gave up after $restarts restarts. Repeat the command to go on"
