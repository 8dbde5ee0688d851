"""`get_logger`, for programs that were written for TransferQueue and log through it."""

import logging
import os


def get_logger(name: str | None = None, default_level: str = "WARNING") -> logging.Logger:
    """Returns a logger at the level that TQ_LOGGING_LEVEL names."""
    logger = logging.getLogger(name)
    logger.setLevel(os.environ.get("TQ_LOGGING_LEVEL", default_level).upper())
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        logger.addHandler(handler)
    return logger
