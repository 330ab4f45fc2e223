"""Reads a run's records for the dashboard and reports."""
