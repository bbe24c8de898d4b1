#!/usr/bin/env bash
# Runs new_tokens.py in an environment that has keras-hub.
here=$(dirname "$(realpath "$0")")
exec "$here/hub_python.sh" "$here/new_tokens.py" "$@"
