"""From the settings, and a worker's share of its machine, to what the worker is told."""

from abreast_server.settings import LEAST_PROGRAM_BYTES, Settings
from abreast_server.workers.messages import AppSource, Assignment


def assignment_for(
    settings: Settings, app: AppSource | None, index: int, cores: int, memory: int
) -> Assignment:
    return Assignment(
        app,
        index,
        settings.device,
        settings.threads or cores,
        settings.request_examples,
        settings.reply_bytes,
        settings.program_bytes or max(memory // 2, LEAST_PROGRAM_BYTES),
        settings.body_bytes,
    )
