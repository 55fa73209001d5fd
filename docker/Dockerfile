# Any Debian or Ubuntu image whose python3 is 3.11 or later. It needs no CUDA: torch brings its own.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# Inductor needs g++ and Python's headers, and the health check needs curl.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH} PIP_NO_CACHE_DIR=1

# The index that torch comes from picks the variant; pip's default has the CUDA build.
# Torch has its own layer, so that a change to the source does not download it again.
ARG TORCH_INDEX=
COPY requirements-dev.txt /src/pins.txt
RUN pip install --constraint /src/pins.txt --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install --constraint /src/pins.txt torch

# What a mounted app imports, as arguments for pip.
ARG PACKAGES=
COPY . /src
RUN pip install --constraint /src/pins.txt "/src[examples]" ${PACKAGES}

# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --create-home abreast \
    && install --directory --owner abreast --group abreast /cache/models /cache/compiled
USER 10001
WORKDIR /home/abreast

# On this address the server refuses to start without a key.
ENV ABREAST_HOST=0.0.0.0 \
    ABREAST_CACHE_DIR=/cache/compiled \
    HF_HOME=/cache/models/huggingface \
    TORCH_HOME=/cache/models/torch \
    PYTHONUNBUFFERED=1
EXPOSE 8000
ENTRYPOINT ["abreast"]
CMD ["serve"]
