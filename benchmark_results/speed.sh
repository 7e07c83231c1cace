#!/bin/sh
# Times a group in turns, and writes speed_GROUP.csv to the current folder, which holds the data.
#   PEERS=folder sh speed.sh model_free|mopo|moba [more contestants]
# PEERS holds the checkouts corl, jax_corl and kit, and venv: this project's packages, and
# jax flax optax distrax omegaconf pydantic gym==0.26.2 tensorboard pandas.
set -eu
here=$(dirname "$0") group=$1
shift
data=data/hopper_medium_replica.hdf5
peer="$PEERS/venv/bin/python $here/peers.py $data"

case $group in
model_free)
    set -- "$@" td3_bc "td3_bc --precision fp32" cure_td3_bc cql --repeats 5 \
        --peer "CORL td3_bc" "$peer corl $PEERS/corl td3_bc" \
        --peer "CORL cql" "$peer corl $PEERS/corl cql" \
        --peer "JAX-CORL td3_bc" "$peer jax_corl $PEERS/jax_corl td3bc"
    ;;
mopo) set -- "$@" mopo --repeats 3 --peer "OfflineRL-Kit mopo" "$peer offlinerl_kit $PEERS/kit" ;;
moba) set -- "$@" moba --repeats 1 ;;
esac
TORCHINDUCTOR_COMPILE_THREADS=1 python "$here/../tools/speed.py" "$@" --dataset $data --seconds 2 \
    --config "$here/../configs/hopper_medium.yaml" --output "speed_$group.csv"
