"""Starts, resumes, forks, downloads and exports runs."""
