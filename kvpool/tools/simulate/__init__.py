"""Replays a trace of requests through the eviction policy."""
