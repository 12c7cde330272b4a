"""The `check` setting: launches under a monitor, and the further runs that `uninit` and `reference` compare with."""
