"""What travels between a client and a server. Nothing here imports torch unless it is handed a tensor."""

MEDIA_TYPE = "application/vnd.abreast.v1+msgpack"
