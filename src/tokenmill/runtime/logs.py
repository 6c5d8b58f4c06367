"""The server's log, which callers do not see."""

import contextvars
import logging
import sys


def configure_logging(level: int) -> None:
    logger = logging.getLogger("tokenmill")
    logger.handlers = [_ServerHandler()]
    logger.propagate = False
    logger.setLevel(level)


class _ServerHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            label = f"{record.levelname}: " if record.levelno >= logging.WARNING else ""
            # Cog gives the caller whatever is written in a prediction's context.
            contextvars.Context().run(sys.stderr.write, f"{label}{self.format(record)}\n")
        except Exception:
            self.handleError(record)
