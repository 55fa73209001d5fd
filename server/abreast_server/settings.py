"""Every setting and limit. Flags, ABREAST_* variables and the table in the docs all come from here."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

MIB = 1 << 20
GIB = 1 << 30
LEAST_PROGRAM_BYTES = GIB  # torch needs most of this to start


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="ABREAST_",
        env_ignore_empty=True,
        hide_input_in_errors=True,
        ser_json_inf_nan="constants",  # fronts get their settings as JSON
    )

    host: str = Field(
        default="127.0.0.1", description="Address to listen on. Any but loopback needs an API key."
    )
    port: int = Field(default=8000, ge=0, le=65535, description="Port to listen on; 0 picks a free one.")
    api_key: str | None = Field(
        default=None, repr=False, description="Key that callers must send as a bearer token."
    )
    api_key_file: Path | None = Field(default=None, description="File that holds the key.")
    allowed_host: Annotated[list[str], NoDecode] = Field(
        default=[],
        description="Host name, besides loopback, that a server without a key answers to. Repeatable.",
    )
    ssl_certfile: Path | None = Field(default=None, description="TLS certificate chain. Turns HTTPS on.")
    ssl_keyfile: Path | None = Field(default=None, description="Its private key, if in another file.")
    ssl_keyfile_password: str | None = Field(default=None, repr=False, description="That key's password.")
    ssl_ca_certs: Path | None = Field(
        default=None, description="Callers must show a certificate that one of these has signed."
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto", description="auto takes CUDA where there is a GPU."
    )
    ray: str | None = Field(
        default=None,
        description="Run the workers on the Ray cluster at HOST:PORT; auto finds this machine's.",
    )
    fronts: int | None = Field(
        default=None, ge=1, description="Processes that speak HTTP; else one per 16 cores, up to 4."
    )
    workers: int | None = Field(
        default=None,
        ge=1,
        description="Processes for served functions, and as many for submitted ones; "
        "else one per GPU, or one per 8 cores.",
    )
    threads: int | None = Field(
        default=None, ge=1, description="Most torch threads per worker; else cores over workers."
    )
    programs: bool = Field(default=True, description="Run functions that clients submit.")
    body_bytes: int = Field(default=64 * MIB, ge=1, description="Largest request body.")
    request_examples: int = Field(default=65536, ge=1, description="Most examples in one request.")
    queue_requests: int = Field(
        default=16384, ge=1, description="Most requests waiting at a front for a kind of worker."
    )
    queue_bytes: int = Field(
        default=GIB, ge=1, description="Most bytes waiting at a front, and most bytes that it is receiving."
    )
    reply_bytes: int = Field(default=GIB, ge=1, description="Largest reply body.")
    blob_bytes: int = Field(default=16 * GIB, ge=1, description="Largest uploaded program or weight.")
    cache_bytes: int = Field(default=32 * GIB, ge=1, description="Most uploaded bytes kept on disk.")
    program_bytes: int | None = Field(
        default=None,
        ge=LEAST_PROGRAM_BYTES,
        description="Most memory of a worker for submitted functions; else half of all memory, over workers.",
    )
    run_seconds: float = Field(
        default=60, gt=0, description="Longest run of a batch before its worker is replaced."
    )
    drain_seconds: int = Field(
        default=30, ge=0, description="How long shutdown waits for requests in progress."
    )

    @field_validator("allowed_host", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @field_validator("ray")
    @classmethod
    def _require_running_cluster(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"auto|[^/\s]+:\d{1,5}", value):
            raise ValueError("give the HOST:PORT that `ray start --head` printed, or auto")
        return value

    @model_validator(mode="after")
    def _require_certificate(self) -> Self:
        if (self.ssl_keyfile or self.ssl_ca_certs) and not self.ssl_certfile:
            raise ValueError("the TLS settings need --ssl-certfile")
        return self

    @model_validator(mode="after")
    def _read_key(self) -> Self:
        if self.api_key_file is not None:
            try:
                self.api_key = self.api_key_file.read_text()
            except OSError as error:
                raise ValueError(f"cannot read the API key file: {error}") from None
        if self.api_key is not None:
            self.api_key = self.api_key.strip()
            if not self.api_key:
                raise ValueError("the API key is empty")
        return self
