# Snakemake reads this on every run, beside any --profile.

# The workflow takes its own lock, which a killed run does not leave behind.
nolock: true
rerun-incomplete: true
scheduler: greedy

# Each local job claims its thousandths of the real cores and memory, whatever --cores says.
resources:
  machine_share: 1000
