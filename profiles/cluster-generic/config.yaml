executor: cluster-generic
jobs: 50 # submitted at a time
cores: 8 # at most, in one job
local-cores: 2 # for downloads, figures and the page, on the submitting host
retries: 2 # each with twice the memory and time
latency-wait: 60
seconds-between-status-checks: 2

# For PBS. Put your scheduler's three commands here, with your account and queue.
# `runtime` is in minutes.
cluster-generic-submit-cmd: >-
  qsub -V -l select=1:ncpus={threads}:mem={resources.mem_mb}mb -l walltime={resources.runtime}:00
cluster-generic-cancel-cmd: qdel
# Without this, Snakemake never learns that the scheduler has killed a job.
cluster-generic-status-cmd: pbs_status.sh
