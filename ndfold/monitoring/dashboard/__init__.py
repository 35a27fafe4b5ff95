"""Showing computations on a cluster's dashboard: as spans, at `/ndfold`, and in `/metrics`."""

from ndfold.monitoring.dashboard.watch import expect as expect, install as install, watching as watching
