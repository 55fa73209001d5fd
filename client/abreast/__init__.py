"""Run a function written for one example on many, in this process or on an Abreast server."""

from abreast.async_client import AsyncClient, AsyncJob
from abreast.client import Client, Handle, submit
from abreast.errors import AbreastError, ServerError, UnreachableError
from abreast.jobs.job import Job

__all__ = [
    "AbreastError",
    "AsyncClient",
    "AsyncJob",
    "Client",
    "Handle",
    "Job",
    "ServerError",
    "UnreachableError",
    "submit",
]
