"""From NVML to snapshots: the schedule, the worker process and its supervisor."""

HUNG_SECONDS = 4.0
START_SECONDS = 30.0  # without persistence mode, the driver starts every GPU when NVML opens
