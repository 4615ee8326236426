"""The commands apir-opt, apir-plan and apir-tune, one to a file. This folder is installed as `apir_tools`."""
