# From the repository's root:
#   docker build -f configs/deploy/Dockerfile --target pool -t kvpool-pool .
#   docker build -f configs/deploy/Dockerfile --target engine -t kvpool-engine .
# For Ascend, add --build-arg ENGINE=<your vllm-ascend image>.
ARG ENGINE=vllm/vllm-openai:v0.35.0

FROM python:3.12-bookworm AS wheel
COPY . /src
RUN /src/scripts/wheels

# The node server and the cluster's master. They need no torch and no accelerator.
FROM python:3.12-slim-bookworm AS pool
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libcurl4 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/src/dist,target=/dist \
    pip install --no-cache-dir "$(echo /dist/kvpool-*.whl)[admin,mooncake,valkey]"
# Mooncake's launchers would do this at their first run, which only root could.
RUN chmod 755 /usr/local/lib/python3.12/site-packages/mooncake/mooncake_master \
    /usr/local/lib/python3.12/site-packages/mooncake/mooncake_client
# A new volume takes the owner of the directory that it covers.
RUN useradd --uid 10001 --user-group --create-home kvpool && install -d -o kvpool -g kvpool /run/kvpool /var/lib/kvpool
# Empty settings, for a container that mounts none.
RUN install -D -m 644 /dev/null /etc/kvpool/kvpool.yaml
USER 10001:10001
ENV KVPOOL_CONFIG=/etc/kvpool/kvpool.yaml
CMD ["kvpool", "serve"]

# The engine's own image compiles the extensions, so that they fit its Python and its C++ library.
FROM ${ENGINE} AS engine
RUN --mount=target=/src,rw python3 -m pip install --no-cache-dir /src
