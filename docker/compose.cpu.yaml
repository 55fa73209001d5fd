# For a host with no GPU: docker compose -f docker/compose.yaml -f docker/compose.cpu.yaml up
services:
  abreast:
    image: abreast:cpu
    build:
      args:
        TORCH_INDEX: ${ABREAST_TORCH_INDEX:-https://download.pytorch.org/whl/cpu}
    environment:
      ABREAST_DEVICE: cpu
    deploy: !reset null
