#!/bin/sh
# Install the pinned requirements and this checkout into .venv. A second call needs no network.
set -eu
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || python3 -m venv .venv
pip=".venv/bin/python -m pip install --quiet --disable-pip-version-check"
$pip --requirement envs/requirements.txt
$pip --no-build-isolation --no-deps --editable .
