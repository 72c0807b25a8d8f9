# Sourced by the scripts beside it. It makes the temporary folder $work, and defines `install` and `offline`.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'wait; rm -rf "$work"' EXIT
# Without cached bytecode, each of the tests' processes would compile TensorFlow's Python again.
unset PYTHONDONTWRITEBYTECODE
export TF_CPP_MIN_LOG_LEVEL=3
if [ -d ../shared/data/imitation ]; then
  RLPHASE_IMITATION_DATA=$(realpath ../shared/data/imitation)
  export RLPHASE_IMITATION_DATA
fi

python3 -m venv "$work/tools"
"$work/tools/bin/pip" install --quiet "uv==0.14.*"  # its flags change between minor versions
# install NAME ARGUMENTS... makes the environment $work/NAME, and passes the arguments to `uv pip install`.
install() {
  local name=$1
  shift
  python3 -m venv --without-pip "$work/$name"
  "$work/tools/bin/uv" pip install --quiet --system-certs --python "$work/$name" "$@"
}

# Ray probes cloud metadata addresses by itself, so the tests get a network that has only loopback.
command -v ip >/dev/null || { apt-get update -qq && apt-get install -y -qq iproute2; }
offline() { unshare -n sh -c 'ip link set lo up && exec "$@"' sh "$@"; }
