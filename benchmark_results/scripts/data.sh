#!/bin/sh
# Records the studies' datasets into data/.
#
#     sh benchmark_results/scripts/data.sh <folder of policies> [dataset ...]
#
# The folder has dope/, replicas/ and ant_goal_reaching.npz; docs/tasks.md says where they come from.
set -eu
policies=$1
dope=$policies/dope clones=$policies/replicas
shift
[ $# -gt 0 ] || set -- heating hopper_medium hopper_mixed halfcheetah_medium walker2d_medium \
    $(printf '%s_medium_replica ' hopper halfcheetah walker2d) \
    $(printf '%s_medium_expert_replica ' hopper halfcheetah walker2d) \
    $(printf '%s_expert_replica ' pen door hammer relocate) \
    $(printf 'antmaze_%s_replica ' umaze medium_play large_play) \
    neorl_halfcheetah pendulum
mkdir -p data

# A last bit of an action changes the rest of its episode, so every x86 processor is held to the same AVX2 kernels.
export OMP_NUM_THREADS=1 OPENBLAS_CORETYPE=Haswell NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR"

record() { python tools/collect.py --output "data/$name.hdf5" "$@"; }

for name; do
    robot=${name%%_*}
    case $name in
    *_medium_replica) record --env "$robot-medium-v2" --policy "$clones/${robot}_medium.npz" ;;
    *_medium_expert_replica)
        record --env "$robot-medium-expert-v2" --policy "$clones/${robot}_medium.npz" "$clones/${robot}_expert.npz" ;;
    *_expert_replica) record --env "$robot-expert-v1" --policy "$clones/${robot}_expert.npz" --steps 2e5 ;;
    antmaze_*_replica)
        maze=$(echo "$name" | sed 's/antmaze_//; s/_replica//; s/_/-/')
        python "$(dirname "$0")/record_antmaze.py" "$policies/ant_goal_reaching.npz" "$maze" "data/$name.hdf5" ;;
    neorl_halfcheetah)  # NeoRL's observation begins with the x position, which this policy ignores
        python -c "import sys, numpy as np
policy = dict(np.load(sys.argv[1]))
policy['fc0/weight'] = np.pad(policy['fc0/weight'], [(0, 0), (1, 0)])
np.savez(sys.argv[2], **policy)" "$clones/halfcheetah_medium.npz" "data/$name.npz"
        record --env neorl-halfcheetah-medium-v3 --policy "data/$name.npz" --steps 2e5 ;;
    pendulum) record --env Pendulum-v1 --steps 20000 ;;
    heating) python "$(dirname "$0")/heating.py" data/heating.hdf5 ;;
    hopper_mixed) record --env hopper-medium-replay-v2 --policy "$dope"/hopper_online_[0-5].npz --steps 4e5 ;;
    hopper_medium) record --env hopper-medium-v2 --policy "$dope"/hopper_online_5.npz ;;
    halfcheetah_medium) record --env halfcheetah-medium-v2 --policy "$dope"/halfcheetah_online_1.npz ;;
    walker2d_medium) record --env walker2d-medium-v2 --policy "$dope"/walker2d_online_6.npz ;;
    *) echo "error: no stand-in is called $name" >&2 && exit 1 ;;
    esac
done
