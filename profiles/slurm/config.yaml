executor: slurm
jobs: 50 # submitted at a time
cores: 8 # at most, in one job
local-cores: 2 # for downloads, figures and the page, on the submitting host
retries: 2 # each with twice the memory and time
latency-wait: 60

slurm-init-seconds-before-status-checks: 5
seconds-between-status-checks: 5

# default-resources:
#   slurm_account: my-account
#   slurm_partition: my-partition
