# docs/clusters.md says how to run this image. CUDA's libraries come with PyTorch's wheel, and the driver from the host.
FROM debian:12.12-slim

# g++ and Python's headers are for torch.compile. EGL renders MuJoCo without a screen. tini passes `docker stop` on.
# Debian drops a version when it has a fix for it, so a pinned one would soon fail to install.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates g++ libegl1 libgl1 libgl1-mesa-dri libopengl0 python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH
WORKDIR /app

# The pinned libraries, in a layer that a change to the code does not rebuild.
# TORCH_BUILD=cu126 takes PyTorch's CUDA 12.6 build, for a driver below 580 or a P100 or V100.
# Debian's own pip is too old for that index.
ARG TORCH_BUILD=""
COPY requirements.txt .
RUN python3 -m venv /opt/venv \
    && pip install --no-cache-dir pip==26.3.1 \
    && if [ -n "$TORCH_BUILD" ]; then \
        pip install --no-cache-dir --index-url "https://download.pytorch.org/whl/$TORCH_BUILD" \
            "$(grep '^torch==' requirements.txt)"; \
    fi \
    && grep -v '^-e' requirements.txt > /opt/venv/pinned.txt \
    && pip install --no-cache-dir -r /opt/venv/pinned.txt
RUN python -c "import torch; assert torch.version.cuda, 'this PyTorch has no CUDA'"

COPY . .
RUN pip install --no-cache-dir --no-deps -e . \
    && chmod -R a+rX /app \
    && install -d -m 1777 /app/data /app/models /app/runs /cache

# All that a run writes goes to the volumes. USER stands in for the name that a `--user` number does not have.
# CC and CXX keep out the host's, which Apptainer would pass in.
ENV D4RL_DATASET_DIR=/app/data \
    HOME=/cache \
    XDG_CACHE_HOME=/cache \
    XDG_CONFIG_HOME=/cache/config \
    XDG_DATA_HOME=/cache/share \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    TRITON_CACHE_DIR=/cache/triton \
    CUDA_CACHE_PATH=/cache/cuda \
    USER=researcher \
    CC=gcc \
    CXX=g++ \
    NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONNOUSERSITE=1 \
    PYTHONUNBUFFERED=1
VOLUME ["/app/data", "/app/models", "/app/runs", "/cache", "/tmp"]

ENTRYPOINT ["/usr/bin/tini", "-s", "--"]
CMD ["adaptive-offline-rl", "--help"]
