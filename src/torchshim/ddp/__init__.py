"""Recording a training job, reading the records, and diagnosing why it is slow or stuck."""

from torchshim.ddp.diagnosing.diagnose import diagnose, summarize
from torchshim.ddp.diagnosing.findings import Finding, Summary
from torchshim.ddp.reading import read
from torchshim.ddp.recording.recorder import Recorder
from torchshim.ddp.snapshot import Snapshot
from torchshim.ddp.usage_records import UsageRecords, usage_records

__all__ = [
    "Finding",
    "Recorder",
    "Snapshot",
    "Summary",
    "UsageRecords",
    "diagnose",
    "read",
    "summarize",
    "usage_records",
]
