# Serves an app on every NVIDIA GPU of this host. docs/deploying.md lists the variables.
name: abreast

services:
  abreast:
    image: abreast:cuda
    # Always build: an image of this name in a registry would be a stranger's.
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE: ${ABREAST_BASE:-debian:bookworm-slim}
        TORCH_INDEX: ${ABREAST_TORCH_INDEX:-}
        PACKAGES: ${ABREAST_PACKAGES:-}
    command: ["serve", "/app/${ABREAST_APP:-embed.py}"]
    env_file:
      - path: .env
        required: false
    environment:
      ABREAST_API_KEY: ${ABREAST_API_KEY:?set it to a secret of your own, such as the output of openssl rand -hex 32}
      ABREAST_DEVICE: cuda
      # Fixed here so that .env cannot move the server away from the published port.
      ABREAST_HOST: 0.0.0.0
      ABREAST_PORT: "8000"
      ABREAST_DRAIN_SECONDS: ${ABREAST_DRAIN_SECONDS:-30}
    # The parts of a duration add up, so this is the drain and 15 seconds more.
    stop_grace_period: ${ABREAST_DRAIN_SECONDS:-30}s15s
    ports:
      - ${ABREAST_PUBLISH:-127.0.0.1:8000}:8000
    volumes:
      - type: bind
        source: ${ABREAST_APP_DIR:-../examples}
        target: /app
        read_only: true
        bind:
          create_host_path: false
      - models:/cache/models
      - compiled:/cache/compiled
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
    healthcheck:
      test: ["CMD", "curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8000/health/ready"]
      interval: 10s
      timeout: 5s
      retries: 3
      # The first start downloads the model.
      start_period: 10m
    restart: unless-stopped
    init: true
    shm_size: 2gb
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  prometheus:
    profiles: [prometheus]
    image: prom/prometheus:v3.5.0
    # It has no key of its own, so it stays on loopback wherever the server is published.
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    secrets: [api_key]
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

secrets:
  api_key:
    environment: ABREAST_API_KEY

volumes:
  models:
  compiled:
  metrics:
