"""Runs that are killed, preempted and given faults."""
