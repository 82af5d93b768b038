"""Post-training calibration: the pipeline, the Hessian, and a file for each step."""
