#!/bin/sh
# Times three groups, each in turns, and writes speed.csv to the current folder, which holds the data.
#   PEERS=folder sh speed.sh
# PEERS holds the checkouts corl, jax_corl and kit, and venv: this project's packages, and
# jax flax optax distrax omegaconf pydantic gym==0.26.2 tensorboard pandas.
set -eu
here=$(dirname "$0") parts=$(mktemp -d)
data=data/hopper_medium_replica.hdf5
peer="$PEERS/venv/bin/python $here/peers.py $data"

time_group() {
    TORCHINDUCTOR_COMPILE_THREADS=1 python "$here/../../tools/speed.py" "$@" --dataset $data --seconds 2 \
        --config "$here/../../configs/hopper_medium.yaml" --output "$parts/$1.csv"
}
time_group td3_bc "td3_bc --precision fp32" cure_td3_bc cql --repeats 9 \
    --peer "CORL td3_bc" "$peer corl $PEERS/corl td3_bc" \
    --peer "CORL cql" "$peer corl $PEERS/corl cql" \
    --peer "JAX-CORL td3_bc" "$peer jax_corl $PEERS/jax_corl td3bc"
time_group mopo --rollout_length 5 --rollout_batch_size 50000 --repeats 5 \
    --peer "OfflineRL-Kit mopo" "$peer offlinerl_kit $PEERS/kit"
time_group moba --repeats 1
awk 'NR == 1 || FNR > 1' "$parts/td3_bc.csv" "$parts/mopo.csv" "$parts/moba.csv" >speed.csv
