# Most alerts follow the daemon's own verdicts, so that they agree with the consoles and clear with their cause.
# A GPU is matched by its uuid, because a lost one's index may have passed to another.
groups:
  - name: gpumon-nodes
    rules:
      - alert: GpumonDaemonDown
        # A target is gpumon's if its job says so, or if it answered as gpumon in the last hour.
        expr: |
          up{job=~".*gpumon.*"} == 0
          or (up == 0 and on (job, instance) last_over_time(gpumon_build_info[1h]))
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus can't scrape gpumon on {{ $labels.instance }}."
          action: Check that the node is up, then the daemon's log, its listen address and its read token.
      - alert: GpuDriverDown
        expr: gpumon_driver_up == 0 unless on (job, instance) gpumon_driver_info{state="released"}
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The NVIDIA driver does not answer on {{ $labels.instance }}."
          action: Drain the node and run `gpumon doctor` on it. After a driver upgrade, reboot it.
      - alert: GpuDriverLeftReleased
        expr: gpumon_driver_info{state="released"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "gpumon on {{ $labels.instance }} let go of the driver an hour ago, and watches no GPU."
          action: If the maintenance is over, send the daemon SIGUSR2.
      - alert: GpuMissing
        expr: gpumon_node_problem{cause="gpus-missing"}
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has fewer GPUs than it should."
          action: Drain the node, see what `lspci` and `dmesg` say, and reboot it.
      - alert: GpumonAllocationsUnknown
        expr: gpumon_scheduler_info{state=~"forbidden|error"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "gpumon on {{ $labels.instance }} can't read the allocations of {{ $labels.scheduler }}."
          action: Jobs' idle GPUs are missing from their accounts. `gpumon doctor` on the node gives the cure.

  - name: gpumon-gpus
    rules:
      - alert: GpuLost
        expr: gpumon_gpu_problem{cause="gpu-lost"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is lost."
          action: Drain the node and reboot it. Replace the GPU if this recurs.
      - alert: GpuStale
        # A GPU that hangs or may not be opened, or a sampler that has stalled.
        expr: |
          gpumon_gpu_up == 0
          and on (job, instance) gpumon_driver_up == 1
          unless on (job, instance, gpu, uuid) gpumon_gpu_problem{cause="gpu-lost"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} gives no readings."
          action: Run `gpumon doctor` on the node. If the GPU hangs, drain the node and reset it or reboot.
      - alert: GpuHardwareXid
        # increase() would miss the first Xid of a code, because its counter is born at 1.
        expr: |
          gpumon_gpu_xid_info{origin="hardware"}
          and on (job, instance, uuid, xid) (time() - gpumon_gpu_xid_last_timestamp_seconds < 15 * 60)
        labels: {severity: warning}
        annotations:
          summary: "Xid {{ $labels.xid }} on GPU {{ $labels.gpu }} of {{ $labels.instance }}: {{ $labels.meaning }}."
          action: Follow the action for this Xid in the daemon's /api/v1/events. If it recurs, have the GPU tested.
      - alert: GpuUncorrectableEcc
        expr: gpumon_gpu_problem{cause="ecc-uncorrectable"}
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} has uncorrectable memory errors."
          action: Reset the GPU, then restart its jobs. Replace it if this recurs.
      - alert: GpuRowRemapFailed
        expr: gpumon_gpu_problem{cause="row-remap-failed"}
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} could not replace a bad memory row."
          action: Drain the node and replace the GPU.
      - alert: GpuRepairPending
        expr: gpumon_gpu_problem{cause=~"row-remap-pending|page-retirement-pending|repair-pending"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} needs a reset ({{ $labels.cause }})."
          action: Reset the GPU when its jobs have ended.
      - alert: GpuThermalSlowdown
        # Slowdown comes and goes, and each gap would restart the wait.
        expr: max_over_time(gpumon_gpu_problem{cause="thermal-slowdown"}[3m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Heat slows GPU {{ $labels.gpu }} of {{ $labels.instance }}."
          action: Check its fans, its airflow and the room's temperature.
      - alert: GpuPowerBrake
        expr: max_over_time(gpumon_gpu_problem{cause="power-brake"}[3m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The server's power brake slows GPU {{ $labels.gpu }} of {{ $labels.instance }}."
          action: Check the server's power supplies and its BMC's log.
      - alert: GpuLinkFault
        expr: gpumon_gpu_problem{cause=~"pcie-narrow|nvlink-down|nvlink-errors"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} has a faulty link ({{ $labels.cause }})."
          action: Drain the node and reset its GPUs. If the fault stays, reseat the GPU and check its links.
      # These two take every cause that has no alert of its own.
      - alert: GpuFailed
        expr: |
          gpumon_gpu_problem{status="failed", cause!~"gpu-lost|gpu-unresponsive|ecc-uncorrectable|row-remap-failed"}
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} has failed ({{ $labels.cause }})."
          action: Start no job on it. `gpumon` on the node gives the reason and the cure.
      - alert: GpuDegraded
        expr: |
          gpumon_gpu_problem{status="degraded", cause!~".*-pending|thermal-slowdown|power-brake|pcie-narrow|nvlink-down|nvlink-errors"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is degraded ({{ $labels.cause }})."
          action: Plan its maintenance. `gpumon` on the node gives the reason and the cure.

  - name: gpumon-use
    rules:
      - alert: GpuMemoryNearlyFull
        # Against free memory, since the driver reserves some that no program can have.
        expr: |
          gpumon_gpu_memory_free_bytes / gpumon_gpu_memory_total_bytes < 0.03
          or gpumon_mig_memory_free_bytes / gpumon_mig_memory_total_bytes < 0.03
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            GPU {{ $labels.gpu }}{{ with $labels.gpu_instance }} (MIG instance {{ . }}){{ end }} of
            {{ $labels.instance }} has {{ $value | humanizePercentage }} of its memory free.
          action: Unless the program takes it all on purpose, lower its batch size or look for a leak.
      - alert: GpuAllocatedButIdle
        expr: |
          gpumon_gpu_allocation_info
          and on (job, instance, uuid) gpumon_gpu_flag{flag="allocated_but_idle"} == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: >-
            GPU {{ $labels.gpu }} of {{ $labels.instance }} has done nothing for an hour, though
            {{ with $labels.slurm_job }}job {{ . }}{{ else }}pod {{ or $labels.exported_pod $labels.pod }}{{ end }}
            holds it.
          action: Ask its owner to end the job, or to ask for fewer GPUs.
      # The daemon has already waited for --stalled-after. The first series adds the command that names the job.
      - alert: GpuBusyButStalled
        expr: |
          gpumon_gpu_symptom_info{flag="busy_but_stalled"}
          or on (job, instance, uuid) gpumon_gpu_flag{flag="busy_but_stalled"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            GPU {{ $labels.gpu }} of {{ $labels.instance }} is fully utilized with no real activity: its job is hung, or waits.
          action: Run `{{ or $labels.command (print "gpumon why -i " $labels.gpu) }}` on the node.
      - alert: GpuSlowerThanPeers
        expr: gpumon_gpu_symptom_info{flag="slower_than_peers"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            GPU {{ $labels.gpu }} of {{ $labels.instance }} is slower than the others of its model in its job:
            compare their {{ $labels.reading }}.
          action: Run `{{ $labels.command }}` on the node.

  # A few series a node: what to federate, or to keep for years.
  - name: gpumon-records
    rules:
      - record: instance:gpumon_gpus:count
        expr: count without (gpu, uuid) (gpumon_gpu_up)
      - record: instance_status:gpumon_gpu_health:sum
        expr: sum without (gpu, uuid) (gpumon_gpu_health)
      - record: instance_flag:gpumon_gpu_flag:sum
        expr: sum without (gpu, uuid) (gpumon_gpu_flag)
      - record: instance:gpumon_gpu_utilization_ratio:avg
        expr: avg without (gpu, uuid) (gpumon_gpu_utilization_ratio)
      - record: instance:gpumon_gpu_sm_active_ratio:avg
        expr: avg without (gpu, uuid) (gpumon_gpu_sm_active_ratio)
      - record: instance:gpumon_gpu_memory_used_bytes:sum
        expr: sum without (gpu, uuid) (gpumon_gpu_memory_used_bytes)
      - record: instance:gpumon_gpu_memory_total_bytes:sum
        expr: sum without (gpu, uuid) (gpumon_gpu_memory_total_bytes)
      - record: instance:gpumon_gpu_power_watts:sum
        expr: sum without (gpu, uuid) (gpumon_gpu_power_watts)
      # rate() extrapolates, which skews short jobs, so it is used only across a reset.
      # A daemon that is scraped twice counts once.
      - record: owner:gpumon_workload_gpu_seconds:rate5m
        expr: |
          sum by (user, namespace, exported_namespace) (
            avg by (instance, user, namespace, exported_namespace, pod, exported_pod, slurm_job) (
              (max_over_time(gpumon_workload_gpu_seconds_total[5m])
                - (gpumon_workload_gpu_seconds_total offset 5m or min_over_time(gpumon_workload_gpu_seconds_total[5m]))
              ) / 300 >= 0
              unless resets(gpumon_workload_gpu_seconds_total[5m]) > 0
              or rate(gpumon_workload_gpu_seconds_total[5m])))
      - record: owner:gpumon_workload_busy_seconds:rate5m
        expr: |
          sum by (user, namespace, exported_namespace) (
            avg by (instance, user, namespace, exported_namespace, pod, exported_pod, slurm_job) (
              (max_over_time(gpumon_workload_busy_seconds_total[5m])
                - (gpumon_workload_busy_seconds_total offset 5m or min_over_time(gpumon_workload_busy_seconds_total[5m]))
              ) / 300 >= 0
              unless resets(gpumon_workload_busy_seconds_total[5m]) > 0
              or rate(gpumon_workload_busy_seconds_total[5m])))
      - record: owner:gpumon_workload_idle_seconds:rate5m
        expr: |
          sum by (user, namespace, exported_namespace) (
            avg by (instance, user, namespace, exported_namespace, pod, exported_pod, slurm_job) (
              (max_over_time(gpumon_workload_idle_seconds_total[5m])
                - (gpumon_workload_idle_seconds_total offset 5m or min_over_time(gpumon_workload_idle_seconds_total[5m]))
              ) / 300 >= 0
              unless resets(gpumon_workload_idle_seconds_total[5m]) > 0
              or rate(gpumon_workload_idle_seconds_total[5m])))
      - record: owner:gpumon_workload_wasted_seconds:rate5m
        expr: |
          sum by (user, namespace, exported_namespace) (
            avg by (instance, user, namespace, exported_namespace, pod, exported_pod, slurm_job) (
              (max_over_time(gpumon_workload_wasted_seconds_total[5m])
                - (gpumon_workload_wasted_seconds_total offset 5m or min_over_time(gpumon_workload_wasted_seconds_total[5m]))
              ) / 300 >= 0
              unless resets(gpumon_workload_wasted_seconds_total[5m]) > 0
              or rate(gpumon_workload_wasted_seconds_total[5m])))
      - record: owner:gpumon_workload_unknown_seconds:rate5m
        expr: |
          sum by (user, namespace, exported_namespace) (
            avg by (instance, user, namespace, exported_namespace, pod, exported_pod, slurm_job) (
              (max_over_time(gpumon_workload_unknown_seconds_total[5m])
                - (gpumon_workload_unknown_seconds_total offset 5m or min_over_time(gpumon_workload_unknown_seconds_total[5m]))
              ) / 300 >= 0
              unless resets(gpumon_workload_unknown_seconds_total[5m]) > 0
              or rate(gpumon_workload_unknown_seconds_total[5m])))
      - record: owner:gpumon_workload_stalled_seconds:rate5m
        expr: |
          sum by (user, namespace, exported_namespace) (
            avg by (instance, user, namespace, exported_namespace, pod, exported_pod, slurm_job) (
              (max_over_time(gpumon_workload_stalled_seconds_total[5m])
                - (gpumon_workload_stalled_seconds_total offset 5m or min_over_time(gpumon_workload_stalled_seconds_total[5m]))
              ) / 300 >= 0
              unless resets(gpumon_workload_stalled_seconds_total[5m]) > 0
              or rate(gpumon_workload_stalled_seconds_total[5m])))
      - record: owner:gpumon_workload_energy_joules:rate5m
        expr: |
          sum by (user, namespace, exported_namespace) (
            avg by (instance, user, namespace, exported_namespace, pod, exported_pod, slurm_job) (
              (max_over_time(gpumon_workload_energy_joules_total[5m])
                - (gpumon_workload_energy_joules_total offset 5m or min_over_time(gpumon_workload_energy_joules_total[5m]))
              ) / 300 >= 0
              unless resets(gpumon_workload_energy_joules_total[5m]) > 0
              or rate(gpumon_workload_energy_joules_total[5m])))
