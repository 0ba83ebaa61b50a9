"""From DistributedDataParallel's logging maps to a diagnosis."""

from torchshim.ddp.diagnosing.diagnosis import diagnose
from torchshim.ddp.diagnosing.findings import Finding
from torchshim.ddp.reading import read
from torchshim.ddp.recording.recorder import Recorder
from torchshim.ddp.snapshot import Snapshot
from torchshim.ddp.usage import UsageRecords, usage_records

__all__ = ["Finding", "Recorder", "Snapshot", "UsageRecords", "diagnose", "read", "usage_records"]
