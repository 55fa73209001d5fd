"""What travels between a client and a server. Nothing here imports torch unless it is handed a tensor."""

import struct

MEDIA_TYPE = "application/vnd.abreast.v1+msgpack"
BLOB_HEAD = struct.Struct("<32sQ")  # before each blob that a request carries: its SHA-256 and its length
