"""`tiltyard report`: a run as one HTML file and PNG plots."""
