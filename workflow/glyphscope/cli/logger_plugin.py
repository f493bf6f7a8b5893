"""A Snakemake logger plugin that forwards log records to the command as events."""

from logging import LogRecord
from typing import Any

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

from glyphscope.utils.progress import send_event

_MAX_CAUSE_LENGTH = 400  # characters


def extract_error_cause(message: str) -> str:
    """Return the error `message` as one line, without its traceback."""
    if message.startswith("Traceback"):
        message = message.strip().splitlines()[-1]
    return " ".join(message.partition('  File "')[0].split())[:_MAX_CAUSE_LENGTH]


class LogHandler(LogHandlerBase):
    writes_to_file = needs_rulegraph = False
    has_filter = has_formatter = True

    @property
    def writes_to_stream(self) -> bool:
        """True in a dry run, to disable Snakemake's default handler on standard output."""
        return bool(self.common_settings.dryrun)

    def emit(self, record: LogRecord) -> None:
        fields: dict[str, Any] = vars(record)
        match fields.get("event"):
            case LogEvent.RUN_INFO:
                send_event("planned", jobs=fields.get("stats", {}))
            case LogEvent.JOB_INFO:
                send_event(
                    "started",
                    job=fields["jobid"],
                    rule=fields["rule_name"],
                    wildcards=dict(fields["wildcards"]),
                    log=next(map(str, fields["log"]), None),
                )
            case LogEvent.JOB_FINISHED:
                send_event("finished", job=fields["job_id"])
            case LogEvent.PROGRESS:
                send_event("counted", done=fields["done"], total=fields["total"])
            case LogEvent.JOB_ERROR:
                send_event("error", cause=f"a job of the rule {fields['rule_name']} failed")
            case LogEvent.ERROR:
                send_event("error", cause=extract_error_cause(record.getMessage()))
