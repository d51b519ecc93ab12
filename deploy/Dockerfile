# Tests run its commands, but no Docker engine has built it yet. From the repository's root:
#   docker build --file deploy/Dockerfile --tag rorqual .
# For the GPU back end, add: --build-arg EXTRAS=fleet,s3,torch

ARG EXTRAS=deepseek,fleet,s3

FROM python:3.11-bookworm AS build
ARG EXTRAS
WORKDIR /source
COPY pyproject.toml constraints.txt CMakeLists.txt README.md LICENSE ./
COPY csrc csrc
COPY src src
# The kernels are built for every instruction set, and chosen when they run.
RUN python -m venv /opt/rorqual \
    && /opt/rorqual/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM python:3.11-slim-bookworm
ARG EXTRAS
# Triton compiles its launchers with the C compiler, as the server starts.
# hadolint ignore=DL3008
RUN case "${EXTRAS}" in *torch*) \
        apt-get update \
        && apt-get install --yes --no-install-recommends gcc libc6-dev \
        && rm -rf /var/lib/apt/lists/* ;; \
    esac
COPY --from=build /opt/rorqual /opt/rorqual
# KubeRay starts Ray from a login shell, which sets its own PATH.
RUN useradd --create-home --uid 1000 rorqual \
    && ln -s /opt/rorqual/bin/ray /opt/rorqual/bin/rorqual /usr/local/bin/
USER 1000
WORKDIR /home/rorqual
ENV HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_enable_worker_prestart=0 \
    RAY_memory_monitor_refresh_ms=0 \
    RAY_worker_niceness=0
EXPOSE 8000
CMD ["rorqual", "--help"]
