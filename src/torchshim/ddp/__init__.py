"""From DistributedDataParallel's logging maps to a diagnosis."""
