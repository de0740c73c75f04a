"""The parts of `make gpu-report`. Its command is in `bench/gpu_report.py`."""
