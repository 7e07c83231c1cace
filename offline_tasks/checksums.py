"""The sums of the datasets' files."""

# ruff: noqa: E501

# D4RL's, as TensorFlow Datasets lists them in its checksums.tsv files.
SHA256 = {
    "halfcheetah_expert-v2.hdf5": "d9fe53bb994eb1e20a99b4fa3412cd76a1bb7966a7ff55e0fcbdd6081bd2965f",
    "halfcheetah_full_replay-v2.hdf5": "27fdf7ea86e5a2cbd24d611ae9e703c86ec2e8e52823abc69dd9af6afb3a36c0",
    "halfcheetah_medium-v2.hdf5": "41324e8487a9556d8cfa4538827f8937f4d63dae3030825ebc9f3a726ed08ca0",
    "halfcheetah_medium_expert-v2.hdf5": "015db75dae5bbe8e94029b71fa0bafc2073365df0c94744e71031189f3f79c06",
    "halfcheetah_medium_replay-v2.hdf5": "48d494a4770c11f48260736dec090b78bdca8375647ed4d24bfa5b6610c7f683",
    "halfcheetah_random-v2.hdf5": "25407aef85b5d16c0f36b4149341edb4acc6a9e88c1db529b2de19e7464874ba",
    "hopper_expert-v2.hdf5": "01aa219a5f8eea5e639eccdc636ec2bf40e317159a95cf4bf6e985f16909941b",
    "hopper_full_replay-v2.hdf5": "56baf95963c51c1e964049a974566c50ba80f289390565523e60c0ba83e0982e",
    "hopper_medium-v2.hdf5": "5bdf1bc4a713c82941de44633df669b36c89850b652a25985166796d25cf71a0",
    "hopper_medium_expert-v2.hdf5": "9d51ad87f8c905be3880d84c6140bcdb7fbf39a19e046a237f238ba34fec9e26",
    "hopper_medium_replay-v2.hdf5": "e121c5f7c9857a307baa9edc6a2c3b48e85fedb9ac316ecddd0f48ca7ef4e39b",
    "hopper_random-v2.hdf5": "63103ef7059db4c0819bd054f4e83ff339030b50bcdb46bdbe50385f234b5054",
    "walker2d_expert-v2.hdf5": "2985dc3d436a8baa10e8f43f946fe1d7c6337a4e4fbc65def70618093b18c59a",
    "walker2d_full_replay-v2.hdf5": "f2720f9d27b2acef6ec9a7d9ad3b80b6c2078ad4467cee668a81e3b3c80bcf2a",
    "walker2d_medium-v2.hdf5": "cf00f43add04c17fdfc2958dd581dea0851b2e5bedbe6fda073758a8f841aeda",
    "walker2d_medium_expert-v2.hdf5": "6b8d7f868c45bbaedf460be797fb7271b46dee6ebe45fe7a64319f2005b59a04",
    "walker2d_medium_replay-v2.hdf5": "e75de96a4f77acf7d4e0d6fdf0d7ccb177c26c44bb4388e4fd99f543ccfa18db",
    "walker2d_random-v2.hdf5": "4e863bb6090cf4a461548bd470564b32f1ae5b32ef3085f816b2ede7f092e7fa",
    "door-cloned-v1.hdf5": "1f6a60ecc4d2a2e5c02f41dd3412be61bb265a33dcf120ceee9e9682d4fe4d48",
    "door-expert-v1.hdf5": "66df4cd4e0a1e0b72ea72653ce088e29ecbfa99bac3cd2b52e64092e9a0aaab4",
    "door-human-v1.hdf5": "f9691288c3ddf2b4e7b31bdae0d8444b80ba035515495f8a902d60c43ee09370",
    "hammer-cloned-v1.hdf5": "e48d75b159bdd72f51d3f01448d3eca4d38275714e11e995c14a36f6cf159db3",
    "hammer-expert-v1.hdf5": "1c069a0f6e4852493023c77dc3b3a12d8d5ac2e3a034827fea3ab8a161e7185f",
    "hammer-human-v1.hdf5": "3e42f3f49b5c92a901601dfe867c6c62a9651cbe79f6760ec8b402a15816a498",
    "pen-cloned-v1.hdf5": "6d1a982cee1950501bedebbddedbcbb377e6284d379986c83abac8a6c0be0c22",
    "pen-expert-v1.hdf5": "3791b8ca6a802061770af2977c051ac3ae261488210ce73788760a5b8308f374",
    "pen-human-v1.hdf5": "209e345b2150b633f30a11612612c60f49e941f127ce6c4dc0cd790501c46f9f",
    "relocate-cloned-v1.hdf5": "8baf2b7f0a7e44e6263e89a4c544a5dd98475f2dada833ba60d887e08fc77772",
    "relocate-expert-v1.hdf5": "ab13714637424e636e768fff1351900dbe5155c5c4529eace97fa1f97a2fd03b",
    "relocate-human-v1.hdf5": "8820800fd733153fc3cac495c237fad1793d00a3650e01cd1510c49fc9964c9c",
    "Ant_maze_big-maze_noisy_multistart_True_multigoal_False_sparse_fixed.hdf5": (
        "c9fec1c1daad97c71d61bd47f4ccc9f74faa855b8a2d2e8107d5378018827e5b"
    ),
    "Ant_maze_big-maze_noisy_multistart_True_multigoal_True_sparse_fixed.hdf5": (
        "ad9dcbac05d1f8744a7a216083f513662f43f64f28a4a5eb225e9811902dfae7"
    ),
    "Ant_maze_hardest-maze_noisy_multistart_True_multigoal_False_sparse_fixed.hdf5": (
        "6d353df2457829925d7f9d4b0215587469908bd57478ea76f16417cfa944f471"
    ),
    "Ant_maze_hardest-maze_noisy_multistart_True_multigoal_True_sparse_fixed.hdf5": (
        "84f775eb7956ea9cc766704710dc520a8ab357adc7522ade47f556f0e335e284"
    ),
    "Ant_maze_u-maze_noisy_multistart_False_multigoal_False_sparse_fixed.hdf5": (
        "5ef15257771c50ef4d23c7de001750e96c8bb5d9b6a5e4a821dcfb3065fbd130"
    ),
    "Ant_maze_u-maze_noisy_multistart_True_multigoal_True_sparse_fixed.hdf5": (
        "c771dd63963cd7d9f55f24a6d809064f6b82250a6aeac4c9d13f9a1d06e8c932"
    ),
}

# A second source agrees on these. Any other file may have been replaced since its sum was listed.
CONFIRMED = {"halfcheetah_medium-v2.hdf5", "walker2d_medium-v2.hdf5"}

# NeoRL's, as its own package lists them.
NEORL_MD5 = {
    "HalfCheetah-v3-high-1000-train-noise.npz": "e253a2613de6acbbb05ad0441e4949b8",
    "HalfCheetah-v3-low-1000-train-noise.npz": "5afc938d022d5ae6afed25397d457e8d",
    "HalfCheetah-v3-medium-1000-train-noise.npz": "b13bd54a0466f86455939a1175762a2a",
    "Hopper-v3-high-1000-train-noise.npz": "91e711f30d4379cd627f63acfcfeb3c7",
    "Hopper-v3-low-1000-train-noise.npz": "95a0c17014ba9fc45e739c820f3910ef",
    "Hopper-v3-medium-1000-train-noise.npz": "c54404ee2f9b3eeb9168b35d48dca341",
    "Walker2d-v3-high-1000-train-noise.npz": "ad15293c78a204fa20bb05e5206d0cb4",
    "Walker2d-v3-low-1000-train-noise.npz": "3e88129538b30400b5b2b81d7f5a0044",
    "Walker2d-v3-medium-1000-train-noise.npz": "a93baf6c53b578cd8c2286ccc1f837d9",
}
