"""The places of the numbers in the file that a test shares with its ranks. Each rank's step comes last."""

FAULT, CULPRIT, FIRST_STEP, LAST_STEP, STEPS = range(5)
FAULTS = ("none", "loader", "forward", "backward", "stuck", "mismatch", "checkpoint", "pipeline")
