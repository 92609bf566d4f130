# One image for every command. It has never been built; docs/run-a-node.md says how to use it.
FROM python:3.11-slim

# Triton and torch.compile build small modules as they run.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY sparseloco sparseloco
COPY gauntlet gauntlet
COPY neurons neurons
# On Linux this takes the CUDA build of torch, which brings its own libraries and also runs without a GPU.
RUN pip install --no-cache-dir --constraint constraints.txt . \
    && install -d -m 1777 /state

# Any user may run it: pass the --user that owns the hotkey file.
USER 1000
WORKDIR /state
ENV HOME=/state \
    GAUNTLET_STATE_DIR=/state \
    BT_WALLET_PATH=/wallets \
    NUMBA_CACHE_DIR=/state/kernels \
    TORCHINDUCTOR_CACHE_DIR=/state/torch
VOLUME /state
ENTRYPOINT ["gauntlet"]
CMD ["miner"]
