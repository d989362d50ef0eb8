"""The history file's layout. A released migration is never edited: a change is one more of them."""

FILE_NAME = "history.sqlite"
APPLICATION_ID = int.from_bytes(b"GPUh")

# A row covers `step` seconds from `time`, and lives at one step only. As it ages it is merged into the next.
RAW_STEP = 1
BATCH_SECONDS = 5.0  # a raw row of usage holds about so long, up to its `time`
ROLL_UPS = ((60, 15 * 60), (300, 6 * 3600), (3600, 3 * 86400))  # each step, and the age at which it begins
STEPS = (RAW_STEP, *(step for step, _ in ROLL_UPS))
# Naming the steps lets a search by time use the index.
ANY_STEP = f"step IN {STEPS}"

_AMOUNTS_1 = """gpu_seconds REAL NOT NULL, busy_seconds REAL NOT NULL, idle_seconds REAL NOT NULL,
    unknown_seconds REAL NOT NULL, energy_joules REAL NOT NULL, peak_memory_bytes INTEGER"""

# The tables whose rows age, each with the column that says whose a row is.
SERIES = {"readings": "gpu", "owner_usage": "owner", "process_usage": "process"}

# A file's user_version is the number of these that it has been through.
MIGRATIONS: tuple[str, ...] = (
    f"""
    CREATE TABLE gpus (id INTEGER PRIMARY KEY, uuid TEXT NOT NULL UNIQUE, "index" INTEGER, model TEXT);
    CREATE TABLE readings (
        step INTEGER NOT NULL, time INTEGER NOT NULL, gpu INTEGER NOT NULL, samples INTEGER NOT NULL,
        utilization_ratio REAL, sm_active_ratio REAL, tensor_active_ratio REAL, dram_active_ratio REAL,
        memory_used_bytes REAL, power_watts REAL, temperature_celsius REAL, sm_clock_hertz REAL,
        peak_memory_used_bytes REAL, peak_power_watts REAL, peak_temperature_celsius REAL,
        -- How many of the samples had each reading.
        utilization_ratio_n INTEGER, sm_active_ratio_n INTEGER, tensor_active_ratio_n INTEGER,
        dram_active_ratio_n INTEGER, memory_used_bytes_n INTEGER, power_watts_n INTEGER,
        temperature_celsius_n INTEGER, sm_clock_hertz_n INTEGER);
    CREATE INDEX readings_by_time ON readings (step, time);

    -- In a unique key, '' and 0 stand for unknown, because no two NULLs are equal.
    CREATE TABLE owners (
        id INTEGER PRIMARY KEY, user TEXT NOT NULL, container TEXT NOT NULL, pod TEXT NOT NULL,
        namespace TEXT NOT NULL, slurm_job TEXT NOT NULL,
        UNIQUE (user, container, pod, namespace, slurm_job));
    CREATE TABLE processes (
        id INTEGER PRIMARY KEY, pid INTEGER NOT NULL, started REAL NOT NULL, owner INTEGER NOT NULL,
        name TEXT, last_seen INTEGER NOT NULL, UNIQUE (pid, started, owner));

    -- An owner of NULL is GPU time that nobody held.
    CREATE TABLE owner_usage (step INTEGER NOT NULL, time INTEGER NOT NULL, owner INTEGER, {_AMOUNTS_1});
    CREATE INDEX owner_usage_by_time ON owner_usage (step, time);
    CREATE TABLE process_usage (
        step INTEGER NOT NULL, time INTEGER NOT NULL, process INTEGER NOT NULL, {_AMOUNTS_1});
    CREATE INDEX process_usage_by_time ON process_usage (step, time);

    CREATE TABLE events (
        id INTEGER PRIMARY KEY, time REAL NOT NULL, cause TEXT NOT NULL, severity TEXT NOT NULL,
        message TEXT NOT NULL, action TEXT, gpu INTEGER, uuid TEXT);
    """,
    """
    -- Every time is given by the clock of its row's era, which is the boot's clock plus `boot_time`.
    CREATE TABLE eras (
        id INTEGER PRIMARY KEY, boot TEXT, boot_time REAL, since REAL NOT NULL, until REAL NOT NULL);
    -- When use was being booked.
    CREATE TABLE coverage (era INTEGER NOT NULL, since REAL NOT NULL, until REAL NOT NULL);
    CREATE INDEX coverage_by_time ON coverage (era, until);
    -- When damage to the file took rows of the table named in `series`.
    CREATE TABLE losses (
        era INTEGER NOT NULL, since REAL NOT NULL, until REAL NOT NULL, series TEXT NOT NULL);

    -- Beside an idle neighbour a workload can be busy for longer than it holds. Its idle time is still waste.
    ALTER TABLE owner_usage ADD COLUMN wasted_seconds REAL NOT NULL DEFAULT 0;
    ALTER TABLE process_usage ADD COLUMN wasted_seconds REAL NOT NULL DEFAULT 0;
    UPDATE owner_usage SET wasted_seconds = max(idle_seconds, gpu_seconds - unknown_seconds - busy_seconds)
        WHERE owner NOT NULL;
    UPDATE process_usage SET wasted_seconds = max(idle_seconds, gpu_seconds - unknown_seconds - busy_seconds);

    ALTER TABLE events ADD COLUMN era INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE readings ADD COLUMN era INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE owner_usage ADD COLUMN era INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE process_usage ADD COLUMN era INTEGER NOT NULL DEFAULT 1;
    DROP INDEX readings_by_time;
    DROP INDEX owner_usage_by_time;
    DROP INDEX process_usage_by_time;
    CREATE INDEX readings_by_time ON readings (era, step, time);
    CREATE INDEX owner_usage_by_time ON owner_usage (era, step, time);
    CREATE INDEX process_usage_by_time ON process_usage (era, step, time);

    ALTER TABLE processes RENAME TO processes_1;
    CREATE TABLE processes (
        id INTEGER PRIMARY KEY, pid INTEGER NOT NULL, started REAL NOT NULL, owner INTEGER NOT NULL,
        name TEXT, last_seen INTEGER NOT NULL, start_uptime REAL, era INTEGER NOT NULL);
    INSERT INTO processes SELECT *, NULL, 1 FROM processes_1;
    DROP TABLE processes_1;
    CREATE INDEX processes_by_pid ON processes (pid, owner);
    """,
)

# Each column of `readings` with its reading, and the member if that is a labelled set.
MEANS: dict[str, tuple[str, str | None]] = {
    "utilization_ratio": ("utilization_ratio", None),
    "sm_active_ratio": ("sm_active_ratio", None),
    "tensor_active_ratio": ("tensor_active_ratio", None),
    "dram_active_ratio": ("dram_active_ratio", None),
    "memory_used_bytes": ("memory_used_bytes", None),
    "power_watts": ("power_watts", None),
    "temperature_celsius": ("temperature_celsius", None),
    "sm_clock_hertz": ("clock_hertz", "sm"),
}
PEAKS = {f"peak_{name}": MEANS[name] for name in ("memory_used_bytes", "power_watts", "temperature_celsius")}
PEAK = "peak_memory_bytes"  # the one amount that is not summed
AMOUNTS = (
    "gpu_seconds",
    "busy_seconds",
    "idle_seconds",
    "unknown_seconds",
    "energy_joules",
    PEAK,
    "wasted_seconds",
)

# How rows merge, in the order of their columns. A sample that lacks a reading has no weight in its mean.
MERGED_READINGS = ", ".join(
    [
        "sum(samples)",
        *(f"sum({name} * {name}_n) / sum({name}_n)" for name in MEANS),
        *(f"max({name})" for name in PEAKS),
    ]
)
MERGED_COUNTS = ", ".join(f"sum({name}_n)" for name in MEANS)
MERGED_AMOUNTS = ", ".join(f"{'max' if name == PEAK else 'total'}({name}) AS {name}" for name in AMOUNTS)
