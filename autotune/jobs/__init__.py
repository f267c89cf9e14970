"""The jobs: training, serving, threads, tune and calibration."""
