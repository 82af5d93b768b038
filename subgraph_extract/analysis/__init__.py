"""A float model and its quantized twin on data: the workspace, and the calls that measure."""

TASKS = ("classes", "labels", "pixels", "detections", "embeddings")
