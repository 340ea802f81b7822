# Built from the repository's root; docker-compose.yml names the two targets.
FROM python:3.12-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
# A volume takes the owner of the folder that it is mounted on.
RUN useradd --create-home tiletune && install --directory --owner tiletune /data
ENV XDG_DATA_HOME=/data TILETUNE_CACHE=/data/cache TRITON_CACHE_DIR=/data/triton
ENTRYPOINT ["tiletune"]

# The service runs no kernel code, so it goes without torch and Triton.
FROM base AS service
COPY docker/service-requirements.txt /tmp/
RUN pip install --requirement /tmp/service-requirements.txt
COPY . /tmp/tiletune
RUN pip install --no-deps /tmp/tiletune
USER tiletune

# Triton compiles its launchers with a C compiler. torch's wheel brings the CUDA libraries.
FROM base AS worker
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
# Winners are exact only for the Triton version that programs run, and each torch brings its own.
ARG TORCH=torch
RUN pip install "$TORCH"
COPY . /tmp/tiletune
RUN pip install '/tmp/tiletune[triton]'
USER tiletune
