#!/bin/sh
# Writes speed_GROUP.csv to the current folder, which holds the data. See speed.md.
#   PEERS=folder sh speed.sh model_free|mopo|moba|moba_large      (each needs up to 21 GB)
# PEERS holds the checkouts corl, jax_corl and kit, and a virtual environment, venv, with their packages and d3rlpy.
set -eu
here=$(dirname "$0") group=$1
data=data/hopper_medium.hdf5 large="--dataset data/ten_million.hdf5"
peer="$PEERS/venv/bin/python $here/peers.py $data"
[ -e data/ten_million.hdf5 ] || PYTHONPATH="$here/../tools" python -c \
    "import speed; speed.resize('$data', 10**7, 'data/ten_million.hdf5')"

case $group in
model_free)
    set -- td3_bc cure_td3_bc cql cure_cql
    for script; do set -- "$@" "$script --precision fp32" "$script $large"; done
    for script in cure_td3_bc cure_cql; do set -- "$@" "$script --n_critics 2" "$script --n_critics 9"; done
    set -- "$@" --repeats 5 --config "$here/../configs/presets/paper.yaml" \
        --peer "CORL td3_bc" "$peer corl $PEERS/corl td3_bc" --peer "CORL cql" "$peer corl $PEERS/corl cql" \
        --peer "d3rlpy td3_bc" "$peer d3rlpy td3_bc" --peer "d3rlpy cql" "$peer d3rlpy cql" \
        --peer "JAX-CORL td3_bc" "$peer jax_corl $PEERS/jax_corl td3bc" \
        --peer "JAX-CORL cql" "$peer jax_corl $PEERS/jax_corl cql"
    ;;
mopo)
    set -- mopo "mopo --precision fp32" "mopo $large" --repeats 3 \
        --peer "OfflineRL-Kit mopo" "$peer offlinerl_kit $PEERS/kit"
    ;;
moba)
    set -- moba "moba --precision fp32" "moba --n_models 7" "moba --precision fp32 --compile false" --repeats 3
    ;;
moba_large)
    set -- "moba $large" --repeats 1
    ;;
esac
TORCHINDUCTOR_COMPILE_THREADS=1 python "$here/../tools/speed.py" "$@" --config "$here/../configs/hopper_medium.yaml" \
    --dataset $data --seconds 3 --workers 2 --output "speed_$group.csv"
