#!/bin/sh
# Records the stand-in datasets into data/, from the policy snapshots of the DOPE benchmark (Fu et al., 2021).
# A name that ends in _replica, such as hopper_medium_expert_replica, takes the folder of clones instead.
#
#     sh benchmark_results/data.sh <folder of snapshots> [dataset ...]
set -eu
snapshots=$1
shift
[ $# -gt 0 ] || set -- hopper_medium hopper_mixed halfcheetah_medium walker2d_medium

# A last bit of an action changes the rest of its episode, so every x86 processor is held to the same AVX2 kernels.
export OMP_NUM_THREADS=1 OPENBLAS_CORETYPE=Haswell NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR"

record() { python tools/collect.py --output "data/$name.hdf5" "$@"; }

for name; do
    robot=${name%%_*}
    case $name in
    *_medium_replica) record --env "$robot-medium-v2" --policy "$snapshots/${robot}_medium.npz" ;;
    *_medium_expert_replica)
        record --env "$robot-medium-expert-v2" --policy "$snapshots/${robot}_medium.npz" "$snapshots/${robot}_expert.npz" ;;
    hopper_mixed) record --env hopper-medium-replay-v2 --policy "$snapshots"/hopper_online_[0-5].npz --steps 4e5 ;;
    hopper_medium) record --env hopper-medium-v2 --policy "$snapshots"/hopper_online_5.npz ;;
    halfcheetah_medium) record --env halfcheetah-medium-v2 --policy "$snapshots"/halfcheetah_online_1.npz ;;
    walker2d_medium) record --env walker2d-medium-v2 --policy "$snapshots"/walker2d_online_6.npz ;;
    *) echo "error: no stand-in is called $name" >&2 && exit 1 ;;
    esac
done
