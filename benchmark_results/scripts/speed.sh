#!/bin/sh
# Times the six scripts and CORL in turns, and writes speed.csv to the current folder, which holds
# the data. CORL names a checkout of it, whose scripts also need gym==0.26.2.
#   CORL=folder sh speed.sh
set -eu
here=$(dirname "$0") data=data/hopper_medium_replica.hdf5
configs=$here/../../configs
peer="python $here/peers.py $data $CORL"

TORCHINDUCTOR_COMPILE_THREADS=1 python "$here/../../tools/speed.py" td3_bc cure_td3_bc cql cure_cql \
    "cure_cql --config=$configs/presets/paper.yaml" mopo moba \
    --peer "CORL td3_bc" "$peer td3_bc" --peer "CORL cql" "$peer cql" \
    --env hopper-medium-v2 --dataset $data --rows 1e5 --log_freq 6 --seconds 2 --repeats 5 --output speed.csv
