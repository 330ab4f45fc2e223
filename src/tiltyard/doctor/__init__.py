"""`tiltyard doctor`: checks this machine's engine and learner in one process, without Ray."""
