"""A long-running command's log: a JSON line for each event and, if asked for, TensorBoard's scalars."""

import logging
from pathlib import Path

import structlog

from secure_fcil.errors import ConfigError

_STANDARD = vars(logging.makeLogRecord({})).keys()


class _Scalars(logging.Handler):
    """The numbers of each event that has a `step`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        try:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(folder))
        except ImportError as error:
            raise ConfigError("--tensorboard needs an extra: pip install '.[tensorboard]'.") from error
        except OSError as error:
            raise ConfigError(f"{folder} cannot be written: {error.strerror}. Choose another.") from error

    def emit(self, record: logging.LogRecord) -> None:
        facts = {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if (step := facts.pop("step", None)) is not None:
            for name, value in facts.items():
                if isinstance(value, int | float):
                    self._writer.add_scalar(name, value, step)
            self._writer.flush()


def start_logging(tensorboard: Path | None) -> None:
    lines = logging.StreamHandler()
    steps = [
        structlog.processors.TimeStamper("iso"),
        structlog.stdlib.add_log_level,
        structlog.stdlib.ExtraAdder(),
        structlog.processors.format_exc_info,
    ]
    renderer = structlog.processors.JSONRenderer(ensure_ascii=False)
    lines.setFormatter(structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=steps))  # type: ignore[arg-type]
    log = logging.getLogger("secure_fcil")
    log.handlers, log.propagate = [lines, *([_Scalars(tensorboard)] if tensorboard else [])], False
    log.setLevel(logging.INFO)
