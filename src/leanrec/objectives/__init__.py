"""The loss, link, calibration and metrics of each kind of label."""
