"""The four stages, as both Prefect and DVC call them.

Each of the first three has a `plan`, which gives the fingerprint of its output and the way to build it.
"""
