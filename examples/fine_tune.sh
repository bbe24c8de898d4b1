#!/usr/bin/env bash
# Runs fine_tune.py in an environment that has keras-hub.
here=$(dirname "$(realpath "$0")")
exec "$here/hub_python.sh" "$here/fine_tune.py" "$@"
