#!/bin/sh
# Print running, success or failed for the PBS job "$1". PBS Professional needs -x for an ended job.
info=$(qstat -f "$1" 2>&1 || qstat -x -f "$1" 2>&1)
if [ $? = 127 ]; then
    echo "qstat was not found; set cluster-generic-status-cmd in the profile" >&2
    echo failed
    exit
fi
case "$info" in
    *"job_state = "[CFX]*[Ee]"xit_status = 0"*) echo success ;;
    *"job_state = "[CFX]*) echo failed ;;
    *"job_state = "*) echo running ;;
    *[Cc]onnect* | *[Cc]ommunication*) echo running ;; # the server is down, not the job
    *) echo success ;; # PBS has forgotten the job; Snakemake now checks its outputs
esac
