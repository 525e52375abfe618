# shellcheck shell=bash
# Cases in which a new worker must prove that the image is still the device's. `run` has the helpers.
