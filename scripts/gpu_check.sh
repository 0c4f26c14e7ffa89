#!/usr/bin/env bash
# Everything worth knowing from a GPU, with no install and no network.
#
#   [STAGES="tests sweep"] [MINUTES=9] [PYTHON=python3] scripts/gpu_check.sh [OUTPUT_FOLDER]
#
# STAGES=checks and STAGES=timings each run one half, in nine minutes.
# Leaves summary.txt and gpu-check.tar.gz (logs and JSON) in the folder, ./gpu-check by default.
# Exits 0 only if no stage failed or ran out of time.
set -uo pipefail

# The stages in order, each with its seconds. One that ends early leaves the rest more, and MINUTES
# scales them all.
checks=(versions:30 smoke:20 tests:340 memcheck:60 racecheck:50 synccheck:40)
timings=(forward:120 backward:140 cases:40 decode:25 host:35 peers:110 sweep:70)
all=("${checks[@]}" "${timings[@]}")
wanted=${STAGES:-checks timings}
wanted=${wanted/checks/${checks[*]%:*}}
wanted=${wanted/timings/${timings[*]%:*}}
chosen=() shares_left=0
for entry in "${all[@]}"; do
    if [[ " $wanted " == *" ${entry%:*} "* ]]; then
        chosen+=("$entry")
        shares_left=$((shares_left + ${entry#*:}))
    fi
done
read -ra asked <<<"$wanted"
if ((${#asked[@]} != ${#chosen[@]})); then
    echo "STAGES is \"$STAGES\"; expected checks, timings, or some of: ${all[*]%:*}." >&2
    exit 2
fi
if [[ ! ${MINUTES:=$((shares_left > 540 ? 18 : 9))} =~ ^[1-9][0-9]{0,3}$ ]]; then
    echo "MINUTES is \"$MINUTES\"; expected a whole number from 1 to 9999." >&2
    exit 2
fi

mkdir -p -- "${1:-gpu-check}" && output=$(cd -- "${1:-gpu-check}" && pwd) || exit 2
root=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}
[[ $python == */* && $python != /* ]] && python=$PWD/$python
scratch=$(mktemp -d) || exit 2
logs=$scratch/gpu-check
mkdir "$logs"
cd "$root" || exit 2

export PYTHONPATH=$root:$root/cpu:$root/cuda:$root/cli:$root/tests${PYTHONPATH:+:$PYTHONPATH}
export PYTHONUNBUFFERED=1
# Without NVIDIA's compiler wheels, numba-cuda takes NVVM from the system's toolkit.
if [[ -z ${CUDA_HOME:-} && -d /usr/local/cuda/nvvm ]]; then
    export CUDA_HOME=/usr/local/cuda
fi
PATH=$PATH${CUDA_HOME:+:$CUDA_HOME/bin}

# However the script ends, what the stages have found so far is kept.
keep_results() {
    local status=$?
    tar -czf "$output/gpu-check.tar.gz" -C "$scratch" gpu-check || status=1
    echo
    tee "$output/summary.txt" <"$logs/summary.txt"
    echo "Logs and JSON: $output/gpu-check.tar.gz"
    rm -rf "$scratch"
    exit "$status"
}
touch "$logs/summary.txt"
trap keep_results EXIT
trap 'exit 130' INT TERM

note() { # STATUS DETAIL
    printf '%-10s %-9s %s\n' "$name" "$@" | tee -a "$logs/summary.txt"
}

# Without torch, the timings include the host and mean something else, so the summary says which.
choose_arrays() {
    local name=arrays
    timeout 150 "$python" -c "import torch; assert torch.cuda.is_available(), 'it has no CUDA'" \
        >"$logs/arrays.log" 2>&1
    case $? in
    0)
        arrays=torch replays=(--graph)
        note torch "Timings are of graph replays."
        ;;
    124)
        failed=1
        note "timed out" "Importing torch took over 150 s. Timings use Numba arrays, and include the host."
        ;;
    *) note numba "Timings include the host. torch: $(tail -n 1 "$logs/arrays.log" | cut -c 1-120)" ;;
    esac
}

arrays=numba replays=() failed=0
if [[ -n ${STAND_IN_DRIVER:-} ]]; then
    # The emulator behind the stand-in is slow, so a rehearsal does a sliver of each stage.
    echo "REHEARSAL on the stand-in driver: nothing here ran on a GPU." >>"$logs/summary.txt"
    tests=(-k "side_stream and numba") cases=(--op transpose_heads) rounds=(--rounds 2)
    every_op=(--op add_rms_norm --tokens 1) headline=(--op rms_norm --tokens 1)
    variants=(--case float8-cache --tokens 1) chain=(--launches 2) sweep=(--threshold light_team --tokens 1)
else
    tests=() cases=() rounds=(--rounds 7) chain=() sweep=()
    every_op=(--full --tokens={1,512,1024,2048,16384})
    variants=(--case={float8-cache,latent,separate,wide-residual} --tokens={1,1024,16384})
    headline=(--op={rms_norm,add_rms_norm,rms_norm_rope_qk,qkv_rope_to_cache} --tokens={1,1024,16384})
    "$python" -c "import xdist" 2>/dev/null && tests=(-n auto --maxprocesses 12)
    choose_arrays
fi

numbarope=("$python" -m numbarope)
bench=("${numbarope[@]}" bench --backend cuda --dtype bfloat16 --json "${rounds[@]}")

# With JSON=1, the command's output goes to STAGE.json and only its errors to STAGE.log.
run() { # COMMAND...
    local began=$SECONDS log=$logs/$name.log status detail=
    local printed=$log alone=(--foreground)
    [[ -n ${JSON:-} ]] && printed=$logs/$name.json
    # pytest and bench write what they have on SIGINT. Without --foreground they would get a second
    # one, sent to the whole process group, which only the sanitizer's child needs.
    [[ $1 == compute-sanitizer ]] && alone=()
    timeout "${alone[@]}" --signal INT --kill-after 10 "$limit" "$@" >>"$printed" 2>>"$log" </dev/null
    case $? in
    0) status=passed ;;
    124 | 137) status="timed out" ;;
    *) status=FAILED ;;
    esac
    if [[ $1 == compute-sanitizer ]] && grep -q "Device not supported" "$log"; then
        status=skipped detail="compute-sanitizer refuses this device."
    elif [[ $name == tests && $status == passed ]] && ! grep -q "[0-9] passed" "$log"; then
        status=skipped
    elif [[ $status != passed ]]; then
        failed=1
    fi
    if [[ -z $detail && ($status != passed || -z ${JSON:-}) ]]; then
        detail=$(grep . "$log" | tail -n 1 | cut -c 1-160)
    fi
    note "$status" "$((SECONDS - began)) s  $detail"
}

stage_versions() {
    { timeout 10 nvidia-smi; timeout 10 "$python" -m pip list; } >"$logs/machine.log" 2>&1
    JSON=1 run "${numbarope[@]}" info --json
}

stage_smoke() {
    run "$python" -c '
import numpy as np
import numbarope as nr
from numbarope_cuda import driver
from numba import cuda

if reason := driver.unavailable():
    raise SystemExit(reason)
result = nr.rms_norm(cuda.to_device(np.full((2, 64), 3, np.float32))).copy_to_host()
np.testing.assert_allclose(result, 1, rtol=1e-5)
print("One launch was right on", driver.describe()[0].name)'
}

# -v names each test as it ends, which survives even a kernel that hangs and ignores SIGINT.
stage_tests() {
    run "$python" -m pytest tests/gpu -v -rfEs -p no:cacheprovider \
        --junitxml "$logs/tests.xml" "${tests[@]}"
}

sanitize() {
    if ! command -v compute-sanitizer >/dev/null; then
        note skipped "compute-sanitizer is not on the PATH."
        return
    fi
    # A caching allocator would hide an overrun inside one of its own large blocks. API errors are
    # left out because libraries probe the driver with calls that they expect to fail.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 run compute-sanitizer \
        --tool "$name" --error-exitcode 1 --report-api-errors no --kernel-name kns=numbarope \
        "${numbarope[@]}" verify --backend cuda --arrays "$arrays" --dtype bfloat16 "${cases[@]}"
}

stage_memcheck() { sanitize; }
stage_racecheck() { sanitize; }
stage_synccheck() { sanitize; }
stage_forward() { JSON=1 run "${bench[@]}" "${every_op[@]}" "${replays[@]}" --peer none; }
stage_backward() { JSON=1 run "${bench[@]}" "${every_op[@]}" "${replays[@]}" --peer none --mode backward; }
stage_cases() { JSON=1 run "${bench[@]}" "${variants[@]}" "${replays[@]}"; }
stage_decode() { run "$python" scripts/decode_graph.py "${chain[@]}" "${rounds[@]}"; }
stage_peers() { JSON=1 run "${bench[@]}" "${headline[@]}" "${replays[@]}"; }
stage_sweep() { run "$python" scripts/sweep_shapes.py "$logs/sweep.json" "${sweep[@]}" "${rounds[@]}"; }
stage_host() { run "$python" scripts/host_time.py "${rounds[@]}"; }

for entry in "${chosen[@]}"; do
    name=${entry%:*} share=${entry#*:}
    limit=$(((60 * MINUTES - SECONDS) * share / shares_left))
    limit=$((limit > 1 ? limit : 1)) shares_left=$((shares_left - share))
    "stage_$name"
done
exit "$failed"
